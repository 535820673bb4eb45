import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import npu_probe
from tests.compiled.support import assert_blames, assert_healthy, boxed, flushed, probed, translating
from tests.support import find, needs_graph_taps, only, run_script

pytestmark = [pytest.mark.slow, needs_graph_taps]


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.ReLU(True), nn.Linear(16, 8)
        self.breaks = breaks

    def forward(self, x):
        hidden = self.act(self.up(self.norm(x)))
        if self.breaks:
            torch._dynamo.graph_break()
        return x + self.down(hidden)


class Net(nn.Module):
    def __init__(self, breaks=False, checkpoints=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Block(breaks), Block(breaks)])
        self.head = nn.Linear(8, 3)
        self.checkpoints = checkpoints

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.head(x)


def batch(rows=5):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows))


def train(model, called=None, sizes=(5, 5)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in sizes:
        optimizer.zero_grad()
        (model if called is None else called)(batch(rows)).square().mean().backward()
        optimizer.step()


@pytest.fixture
def eager(record):
    def eager(model, **how):
        return record(model, lambda: train(model, **how), step_on="auto")

    return eager


def calls(dump, step=0):
    return sorted((r.module, r.op, r.call, r.root) for r in find(dump, kind="module", phase="forward", step=step))


@pytest.mark.parametrize("kind", [{}, {"breaks": True}, {"checkpoints": True}], ids=str)
def test_training_has_the_eager_steps_and_paths(kind, tmp_path, eager):
    model = Net(**kind)
    train(model, probed(model, tmp_path / "c", inner="aot_eager"))
    dump, reference = flushed(tmp_path / "c"), eager(Net(**kind))
    assert dump.steps == [0, 1]
    # After a break inside its loop, Dynamo leaves the rest of `Net.forward` uncompiled.
    assert {call[0] for call in set(calls(dump, 1)) ^ set(calls(reference, 1))} == (
        {"head"} if model.blocks[0].breaks else set()
    )
    assert any("were not checked" in note for note in assert_healthy(dump, reference).notes)


def test_one_graph_serves_each_layer_under_its_own_path(tmp_path, eager):
    model = Net()
    for block in model.blocks:
        block.compile(backend="npu_probe", options={"dump_path": tmp_path / "c", "inner": "aot_eager"})
    train(model)
    dump, reference = flushed(tmp_path / "c"), eager(Net())
    assert calls(dump) == [call for call in calls(reference) if call[0] != "head"]
    assert_healthy(dump, reference)


def test_a_function_around_the_model(tmp_path, record):
    model = Net()

    def loss(x):
        return model(x).square().mean()

    probed(loss, tmp_path / "c")(batch()).backward()
    dump = flushed(tmp_path / "c")
    model.zero_grad()
    reference = record(model, lambda: loss(batch()).backward())
    assert calls(dump) == calls(reference)
    assert_healthy(dump, reference)


def test_dynamic_shapes_warm_caches_and_a_changed_filter(tmp_path, eager):
    for name, options in (("all", {}), ("head", {"include": "head"}), ("again", {})):
        model = Net()
        train(model, probed(model, tmp_path / name, dynamic=True, **options), sizes=(5, 7))
    assert {record.module for record in flushed(tmp_path / "head").records()} == {"head"}
    assert npu_probe.compare(tmp_path / "again", tmp_path / "all").verdict == "identical"
    assert_healthy(tmp_path / "all", eager(Net(), sizes=(5, 7)))


def test_every_node_is_tapped_on_request(tmp_path, eager):
    model = Net()
    train(model, probed(model, tmp_path / "c", taps="all"))
    dump = flushed(tmp_path / "c")
    assert all("intrusive" in record.flags for record in find(dump, kind="op"))
    assert any("intrusive" in warning for warning in dump.warnings)
    assert find(dump, "aten.rsqrt", module="blocks.1.norm")
    assert_healthy(dump, eager(Net()))


@pytest.mark.parametrize("inner", [aot_autograd(fw_compiler=translating), translating], ids=["aten", "dynamo"])
def test_other_backends_are_recorded_at_the_boundary(inner, tmp_path, eager):
    model = Net()
    train(model, probed(model, tmp_path / "c", inner=inner))
    dump = flushed(tmp_path / "c")
    assert only(dump, module="", kind="module", phase="backward", step=0).outputs
    assert any("boundary" in note for note in assert_healthy(dump, eager(Net())).notes)


def test_a_miscompiled_backward_graph(tmp_path, eager):
    def backward(graph, inputs):
        node = next(node for node in graph.graph.nodes if node.target is torch.ops.aten.threshold_backward.default)
        node.update_arg(2, 0.3)
        graph.recompile()
        return boxed(graph, inputs)

    model = Net()
    train(model, probed(model, tmp_path / "c", inner=aot_autograd(fw_compiler=boxed, bw_compiler=backward)))
    assert_blames(flushed(tmp_path / "c"), eager(Net()), "blocks.1", "backward")


def test_a_missing_phase_is_no_pass(tmp_path, record):
    model = Net()
    probed(model, tmp_path / "c", inner="aot_eager")(batch())
    dump, reference = flushed(tmp_path / "c"), record(model, lambda: model(batch()).sum().backward())
    assert npu_probe.compare(dump, reference).verdict == npu_probe.compare(reference, dump).verdict == "inconclusive"


def test_recording_goes_on_after_a_flush(tmp_path):
    compiled = probed(Net(), tmp_path / "c", inner="aot_eager", step_on="forward")
    result = compiled(batch())
    assert flushed(tmp_path / "c").complete
    result.sum().backward()
    compiled(batch())
    npu_probe.Probe.open_probes[0]._recorder.writer.flush()
    assert not npu_probe.load(tmp_path / "c").complete
    dump = flushed(tmp_path / "c")
    assert {(r.step, r.phase) for r in dump.records()} == {(0, "forward"), (0, "backward"), (1, "forward")}
    assert dump.complete


def test_without_a_folder_it_feeds_the_active_probe(record, eager):
    model = Net()
    compiled = torch.compile(model, backend="npu_probe", options={"inner": "aot_eager"})
    dump, reference = record(model, lambda: train(model, compiled), step_on="auto"), eager(Net())
    assert calls(dump) == calls(reference)
    assert len(find(dump, "aten.addmm", step=0)) == 5
    assert_healthy(dump, reference)


def test_a_compiled_torch_module_is_recorded_once_by_the_active_probe(record):
    model = nn.Sequential(nn.Linear(8, 4))
    compiled = torch.compile(model, backend="npu_probe", options={"inner": "aot_eager"})
    assert calls(record(model, lambda: compiled(batch()))) == [("", "Sequential", 0, 0), ("0", "Linear", 0, 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iner": "eager"}, "Did you mean 'inner'"),
        ({"inner": "aot_eagr"}, "Did you mean 'aot_eager'"),
        ({"taps": "every"}, "'taps' cannot be"),
        ({"inner_options": 3}, "'inner_options' cannot be"),
        ({"dump_path": None}, "No folder to write to"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(Exception, match=message):
        probed(Net(), tmp_path / "c", **options)(batch())
    assert not (tmp_path / "c").exists()


def test_it_needs_no_import_and_is_whole_at_exit(tmp_path):
    run_script(
        tmp_path,
        """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
        compiled = torch.compile(model, backend="npu_probe", options={"dump_path": "out", "inner": "eager"})
        with torch.no_grad():
            for _ in range(3):
                compiled(torch.ones(2, 4))
        """,
    )
    dump = npu_probe.load(tmp_path / "out")
    assert dump.complete and dump.steps == [0, 1, 2]
    assert calls(dump, 2) == [("", "Sequential", 0, 0), ("0", "Linear", 0, 0), ("1", "Tanh", 0, 0)]
    assert only(dump, module="", step=2).outputs[0].fingerprint == only(dump, "Tanh", step=2).outputs[0].fingerprint


class Rolling(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = nn.Buffer(torch.zeros(4, 8))

    def forward(self, x):
        self.state[1:3] = x
        return self.state.sum(0) + x


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.rolling, self.norm, self.idle = Rolling(), nn.BatchNorm1d(8), Rolling()

    def forward(self, x, cache, mask):
        cache["keys"][0].add_(x[0])
        self.idle.state.add_(3)
        return self.norm(self.rolling(x)) * (mask & mask)


def writes_of(dump):
    calls = [call for call in dump.records() if call.kind == "module" or call.op == "compiled.region"]
    return {(call.module, value.path): value.norm for call in calls for value in call.outputs if value.written}


@pytest.mark.parametrize(
    ("inner", "mode", "inside_capture"),
    [
        ("eager", torch.enable_grad, False),
        ("aot_eager", torch.inference_mode, False),
        ("aot_eager", torch.no_grad, True),
        ("inductor", torch.no_grad, False),
    ],
)
def test_what_a_graph_changes_in_place_is_measured_after_it(tmp_path, record, inner, mode, inside_capture):
    def run(model):
        with mode():
            model(batch(2), {"keys": [torch.ones(8)]}, torch.ones(8, dtype=torch.bool))

    eager, model = Stateful(), Stateful()
    expected = writes_of(record(eager, lambda: run(eager), level="L0"))
    expected |= {
        ("", "cache.keys.0"): (1 + batch(2)[0]).norm().item(),
        ("", "idle.state"): eager.idle.state.norm().item(),
    }
    if inside_capture:
        compiled = torch.compile(model, backend="npu_probe", options={"inner": inner, "dump_path": tmp_path / "dump"})
        with npu_probe.capture(compiled, tmp_path / "dump"):
            run(compiled)
    else:
        run(probed(model, tmp_path / "dump", inner=inner))
    dump = flushed(tmp_path / "dump")
    assert ("rolling", "state") in expected and writes_of(dump) == pytest.approx(expected, rel=1e-5)
    assert [value.path for value in only(dump, "Rolling").inputs if value.written] == ["state"]


def test_a_function_with_no_module_has_a_record_of_its_writes(tmp_path):
    def store(cache, x):
        cache[:2] = x
        return x + 1

    probed(store, tmp_path, inner="aot_eager")(torch.zeros(4, 8), batch(2))
    assert writes_of(flushed(tmp_path)) == {("", "cache"): pytest.approx(batch(2).norm().item())}
