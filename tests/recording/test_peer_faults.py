"""Faults that users have reported against other dump tools."""

import gc
import weakref

import pytest
import torch
from torch import nn, relu
from torch.nn import functional
from torch.utils import checkpoint

import npu_probe
from tests.cases.workloads import Fn, first_difference, mlp, train
from tests.support import find, only


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_our_reductions_stay_out_of_a_selective_checkpoint(level, record, monkeypatch):
    monkeypatch.setattr("npu_probe.summary.native.AVAILABLE", False)  # so that we do run torch operators
    offered = set()

    def policy(_, op, *args, **kwargs):
        offered.add(str(op))
        return checkpoint.CheckpointPolicy.MUST_SAVE

    contexts = lambda: checkpoint.create_selective_checkpoint_contexts(policy)  # noqa: E731
    model = Fn(lambda s, x: checkpoint.checkpoint(s.net, x, use_reentrant=False, context_fn=contexts), net=mlp().eval())
    x = torch.randn(8, 16, requires_grad=True)
    want, plain = torch.autograd.grad(model(x).max(), x), set(offered)
    got = []
    assert record(model, lambda: got.extend(torch.autograd.grad(model(x).max(), x)), level=level).complete
    assert first_difference(want, got) is None
    assert offered == plain


def test_probe_keeps_no_tensor_or_graph_alive(tmp_path):
    model = mlp()
    gc.disable()
    try:
        with npu_probe.capture(model, tmp_path, task="tensor"):
            x = torch.randn(8, 16, requires_grad=True)
            y = model(x)
            references = [weakref.ref(each) for each in (x, y, x.untyped_storage(), y.untyped_storage())]
            y.sum().backward()
            del x, y
            assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_float16_zeros_compare_without_nan(task, record):
    model = nn.ReLU()
    dumps = [
        record(model, lambda d=dtype: model(-torch.ones(8, dtype=d)), task=task) for dtype in (torch.half, torch.float)
    ]
    result = npu_probe.compare(*dumps)
    assert (result.verdict, result.largest_error) == ("rounding", 0)


def test_module_under_nested_vmap_is_measured(record):
    model, x = nn.Tanh(), torch.randn(2, 3, 4)
    call = only(record(model, lambda: torch.vmap(torch.vmap(model))(x), level="L0", task="tensor"))
    assert torch.equal(call.outputs[0].tensor(), x.tanh())


def test_tensor_that_cannot_be_reduced_is_a_recorded_skip(record):
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise RuntimeError("private layout")

    model, x = nn.Identity(), torch.Tensor._make_wrapper_subclass(Opaque, (4, 4))
    dump = record(model, lambda: model(x), task="tensor")
    value = only(dump).inputs[0]
    assert (value.status, value.shape, value.norm) == ("skipped", (4, 4), None)
    assert "private layout" in dump.warnings[0]
    assert npu_probe.compare(dump, dump).verdict == "inconclusive"


@pytest.mark.filterwarnings("ignore")
def test_forked_workers_add_no_records(tmp_path):
    model = mlp()
    in_worker = lambda batch: model[1](torch.stack(batch)).flip(0)  # noqa: E731
    loader = torch.utils.data.DataLoader(
        torch.randn(12, 16),
        batch_size=4,
        num_workers=2,
        collate_fn=in_worker,
        multiprocessing_context="fork",
        timeout=60,
    )
    with npu_probe.capture(model, tmp_path) as probe:
        for x in loader:
            model.zero_grad()
            model(x).sum().backward()
            probe.step()
    dump = npu_probe.load(tmp_path)
    names = [[call.name for call in dump.records(step) if call.call is not None] for step in range(3)]
    assert names[0] == names[1] == names[2]
    assert dump.complete
    assert not find(dump, "flip")
    assert [path.name for path in tmp_path.iterdir()] == ["rank0"]


def test_functions_imported_earlier_are_seen_and_keep_their_identity(record):
    gelu, same = functional.gelu, []
    dump = record(None, lambda: (relu(torch.ones(1)), same.append(functional.gelu is gelu)))
    assert find(dump, "aten.relu")
    assert same == [True]


@pytest.mark.slow
@pytest.mark.parametrize("level", ["L0", "mix"])
def test_compilation_stays_on_and_the_dump_says_what_it_missed(level, record):
    torch._dynamo.reset()
    graphs, runs = [], []

    def counting(graph, _):
        graphs.append(graph)
        return lambda *inputs: (runs.append(1), graph(*inputs))[1]

    model = mlp()
    compiled = torch.compile(model, backend=counting, fullgraph=True)
    dump = record(model, lambda: train(compiled), level=level)
    train(compiled)
    assert (len(graphs), len(runs)) == (1, 2)
    assert only(dump, kind="module", phase="forward").flags == ("compiled",)
    assert "is compiled" in dump.warnings[0]


def test_extra_clone_unpairs_only_itself(record):
    model, x = Fn(lambda s, x: (x.sin().clone() if s._extra else x.sin()).cos()), torch.ones(4)
    dumps = []
    for model._extra in (True, False):
        dumps.append(record(model, lambda: model(x)))
    result = npu_probe.compare(*dumps)
    assert (result.verdict, result.coverage.total - result.coverage.paired) == ("identical", 1)


def test_direct_call_of_forward_gives_operators_or_a_warning(record):
    model = nn.Linear(16, 2)
    assert find(record(model, lambda: model.forward(torch.ones(1, 16))), "addmm")
    with pytest.warns(npu_probe.ProbeWarning, match=r"not `model\.forward"):
        record(model, lambda: model.forward(torch.ones(16)), level="L0")


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_warm_up_calls_in_one_run_do_not_shift_the_pairing(level, record):
    model, real, dummy = mlp().eval(), torch.randn(8, 16), torch.zeros(8, 16)
    reference = record(model, lambda: model(real), level=level)
    warmed = record(model, lambda: [model(x) for x in (dummy, dummy, real)], level=level)
    assert npu_probe.compare(warmed, reference).verdict == "inconclusive"
    model[3].bias.data += 1
    broken = record(model, lambda: [model(x) for x in (dummy, dummy, real)], level=level)
    assert [culprit.module for culprit in npu_probe.compare(broken, reference).culprits] == ["3"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda y: y.roll(32, 0), "order"),
        (torch.neg, "scale"),
        (lambda y: y * 2, "scale"),
        (lambda y: y * 1.012, "scale"),
    ],
)
def test_changes_that_other_metrics_miss(change, cause, record):
    x = torch.randn(64, 64)
    models = [nn.Sequential(Fn(lambda _, x, f=f: f(x.tanh())), nn.Tanh()) for f in (change, lambda y: y)]
    (culprit,) = npu_probe.compare(*(record(model, lambda m=model: m(x)) for model in models)).culprits
    assert (culprit.module, culprit.cause) == ("0", cause)
