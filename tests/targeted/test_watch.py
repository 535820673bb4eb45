"""`Probe.watch`, and the option `watch`."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import npu_probe
from tests.monitoring.training import bits, mlp, train
from tests.support import run_script
from tests.targeted.faults import double_into
from tests.test_cli import invoke

DECLARED, UNDECLARED, BETWEEN = "declared write", "undeclared write", "change between operators"
each_level = pytest.mark.parametrize("level", ["debug", "L0", "L1", "mix"])


def changes(folder, name=None):
    return [r for r in npu_probe.load(folder).records() if r.change and name in (None, r.line.name)]


def overrun(folder, by, watched=slice(4, 8), **options):
    pool = torch.arange(1.0, 13.0)
    with npu_probe.capture(folder, **options) as probe:
        probe.watch(pool[watched], "neighbour", full=True)
        double_into(torch.ones(4), pool[:4], by)
        probe.save("sum", pool[:4].sum())
    return folder


@each_level
def test_an_overrun_is_an_undeclared_write_with_its_line(tmp_path, level):
    (found,) = changes(overrun(tmp_path, 2, level=level))
    assert (found.kind, found.name, found.change, found.op) == (
        "value",
        "neighbour",
        UNDECLARED,
        "faulty.double_into.default",
    )
    assert found.code.startswith("double_into(")
    assert [v.tensor().tolist() for v in (*found.inputs, *found.outputs)] == [[5, 6, 7, 8], [0, 0, 7, 8]]
    assert f"{UNDECLARED} by faulty.double_into.default at {found.source}" in invoke("show", tmp_path).output


@pytest.mark.parametrize("watched", [slice(None), slice(2, 8), slice(0, None, 2)])
@pytest.mark.parametrize(("by", "change"), [(0, DECLARED), (1, UNDECLARED)])
def test_a_write_is_declared_only_as_far_as_the_argument_reaches(tmp_path, watched, by, change):
    assert [each.change for each in changes(overrun(tmp_path, by, watched, level="debug"))] == [change]


def test_compare_names_a_stray_write_that_the_reference_lacks(tmp_path):
    bad, good = overrun(tmp_path / "bad", 2, level="debug"), overrun(tmp_path / "good", 0, level="debug")
    (culprit,) = npu_probe.compare(bad, good).culprits
    assert (culprit.cause, culprit.op) == ("undeclared_write", "faulty.double_into.default")
    assert npu_probe.compare(good, good).verdict == "identical"


def test_watches_alone_are_no_pass(tmp_path):
    with npu_probe.capture(tmp_path, level="debug") as probe:
        probe.watch(tensor := torch.ones(2), "t")
        tensor.add_(1)
    assert npu_probe.compare(tmp_path, tmp_path).verdict == "inconclusive"


@each_level
@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_update_is_declared_and_keeps_its_bits(tmp_path, level, how):
    plain, model = mlp(), mlp()
    train(plain, plain_optimizer := torch.optim.AdamW(plain.parameters(), **how))
    optimizer = torch.optim.AdamW(model.parameters(), **how)
    with npu_probe.capture(model, tmp_path, level=level, watch="2.weight", step_on="optimizer"):
        train(model, optimizer)
    found = changes(tmp_path, "2.weight")
    assert {(each.change, each.phase, each.step) for each in found} == {(DECLARED, "optimizer", n) for n in range(3)}
    assert all(each.inputs[0].fingerprint not in (None, each.outputs[0].fingerprint) for each in found)
    assert found[0].code == "optimizer.step()"
    assert bits(model, optimizer) == bits(plain, plain_optimizer)


def test_a_write_that_is_no_operator_lies_between_two(tmp_path):
    tensor = torch.zeros(3)
    array = tensor.numpy()
    with npu_probe.capture(tmp_path, level="debug") as probe:
        probe.watch(tensor, "t")
        tensor.sin()
        array[0] = 1
        tensor.cos()
        array[1] = 1
    first, last = changes(tmp_path)
    assert (first.change, first.op, last.change, last.op) == (
        BETWEEN,
        "aten.cos.default",
        BETWEEN,
        "the end of the step",
    )
    assert first.arguments["after"].startswith("aten.sin.default at ")
    assert first.outputs[0].tensor() is None


def test_another_storage_over_the_same_memory_declares_too(tmp_path):
    array = np.zeros(6, np.float32)
    with npu_probe.capture(tmp_path, level="debug") as probe:
        probe.watch(watched := torch.from_numpy(array[2:]), "t")
        torch.from_numpy(array).add_(1)
    assert ([each.change for each in changes(tmp_path)], watched.sum()) == ([DECLARED], 4)


def test_a_limit_ends_that_watch_alone(tmp_path):
    a, b, c = (torch.zeros(2) for _ in range(3))
    with npu_probe.capture(tmp_path, level="debug") as probe:
        probe.watch(a, "a", limit=2)
        probe.watch(b, "b")
        probe.watch(c, "c")
        for number in range(4):
            torch._foreach_add_([a, b, c], 1)
            if number == 2:
                probe.unwatch("c")
    assert [len(changes(tmp_path, name)) for name in "abc"] == [2, 4, 3]
    assert npu_probe.load(tmp_path).warnings == ["The watch 'a' ended at its limit of 2 change(s)."]


def test_a_watch_keeps_nothing_alive_and_says_that_it_saw_nothing(tmp_path):
    with npu_probe.capture(tmp_path, level="debug") as probe:
        tensor = torch.ones(4)
        probe.watch(tensor, "t", full=True)
        tensor.sum()
        references = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        del tensor
        gc.collect()
        assert [each() for each in references] == [None, None]
        torch.zeros(4)
    assert [each.change for each in changes(tmp_path)] == ["no change"]


def test_nothing_is_claimed_of_a_pause_or_of_a_shrunk_storage(tmp_path):
    tensor = torch.zeros(4)
    with npu_probe.capture(tmp_path, level="debug") as probe:
        probe.watch(tensor, "t")
        probe.pause()
        tensor.add_(1)
        probe.resume()
        tensor.untyped_storage().resize_(0)
        torch.ones(1)
        tensor.untyped_storage().resize_(16)
        tensor.fill_(7)
    assert [(each.change, each.op) for each in changes(tmp_path)] == [(DECLARED, "aten.fill_.Scalar")]


def test_an_output_is_watched_until_another_operator_has_run(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            return self.second(self.first(x).mul_(2).sigmoid_().add_(1)).mul_(3)

    rules = [{"output_of": "first:addmm", "until": "aten::sigmoid_", "limit": 3}, {"parameter": "typo"}]
    model = Model()
    with pytest.warns(npu_probe.ProbeWarning, match="'typo' matched nothing"):  # noqa: SIM117
        with npu_probe.capture(model, tmp_path, level="debug", watch=rules), torch.no_grad():
            kept = [model(torch.ones(2, 3)) for _ in range(3)]
    assert [each.op.split(".")[1] for each in changes(tmp_path)] == ["mul_", "sigmoid_", "mul_"], kept


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("t", torch.ones(1)), "needs a name"),
        (([1], "t"), "Cannot watch this list"),
        ((torch.ones(1, device="meta"), "t"), "no data"),
        ((torch.ones(2).to_sparse(), "t"), "dense"),
        ((torch.ones(1), "t", 0), "from 1 up"),
    ],
)
@pytest.mark.filterwarnings("ignore:Nothing was recorded")
def test_bad_arguments(tmp_path, arguments, words):
    with npu_probe.capture(tmp_path) as probe, pytest.raises(npu_probe.ProbeError, match=words):
        probe.watch(*arguments)


@pytest.mark.parametrize(
    "rule", [{}, {"parameter": "a", "output_of": "b"}, {"parameter": "a", "until": "b"}, {"nam": 1}]
)
def test_bad_rules(tmp_path, rule):
    with pytest.raises(npu_probe.ProbeError, match="`watch`"):
        npu_probe.capture(tmp_path, watch=[rule])


@pytest.mark.slow
def test_on_a_device_and_through_a_collective(tmp_path):
    pytest.importorskip("tests.fake_npu")
    source = """
        import torch, torch.distributed as dist, npu_probe
        from tests import fake_npu
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        fake_npu.install()
        tensor, received = torch.zeros(8).to("npu"), torch.zeros(2)
        with npu_probe.capture("run", level="debug") as probe:
            probe.watch(tensor, "device", full=True)
            probe.watch(received, "received")
            tensor[:2].add_(1)
            tensor.host.numpy()[5] = 3
            work = dist.all_gather_into_tensor(received, torch.ones(2), async_op=True)
            [torch.ones(3).sum() for _ in range(5)]
            work.wait()
    """
    run_script(tmp_path, source, GLOO_SOCKET_IFNAME="lo")
    assert [(each.change, each.outputs[0].norm ** 2) for each in changes(tmp_path / "run", "device")] == [
        (DECLARED, pytest.approx(2)),
        (BETWEEN, pytest.approx(11)),
    ]
    assert [(each.change, each.op[:4]) for each in changes(tmp_path / "run", "received")] == [(DECLARED, "c10d")]


def test_each_result_is_watched_and_a_nan_between_operators_is_no_operators_fault(tmp_path):
    with npu_probe.capture(tmp_path, level="debug", watch=[{"output_of": "sin"}]):
        results = [torch.ones(3).sin() for _ in range(2)]
        results[1].numpy()[0] = np.nan
        torch.ones(1)
    assert [each.change for each in changes(tmp_path)] == [BETWEEN, "no change"]
    assert "code that is no operator wrote 1 NaN" in invoke("nan", tmp_path).output
