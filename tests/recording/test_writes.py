"""Writes that nothing reads again, and kernels whose writes the dispatcher cannot see."""

import math

import pytest
import torch
from torch import nn

from tests.cases.workloads import Fn
from tests.support import find, only, run_script

ROWS, NEW = torch.tensor([5, 1]), torch.arange(8.0).view(2, 4)
WRITES = {
    "index_put_": (lambda c: c.index_put_((ROWS,), NEW), NEW),
    "columns": (lambda c: c.__setitem__((slice(None), torch.tensor([-1])), 2.0), torch.full((6, 1), 2.0)),
    "index_copy_": (lambda c: c.index_copy_(-2, ROWS, NEW), NEW),
    "index_add_": (lambda c: c.index_add_(0, ROWS, NEW, alpha=2), 2 * NEW + 7),
    "index_fill_": (lambda c: c.index_fill_(0, torch.tensor(-1), 3), torch.full((1, 4), 3.0)),
    "scatter_": (lambda c: c.scatter_(0, ROWS[:, None].expand(2, 4), NEW), NEW),
    "scatter_add_": (lambda c: c.scatter_add_(1, torch.tensor([[3]]), NEW + 1), torch.tensor([[8.0]])),
    "put_": (lambda c: c.put_(torch.tensor([-1, 2]), NEW[0, :2]), NEW[0, :2]),
    "nothing": (lambda c: c.index_copy_(0, ROWS[:0], NEW[:0]), NEW[:0]),
    "mask": (
        lambda c: c.index_put_((torch.arange(6) < 2,), NEW),
        torch.cat([NEW, torch.zeros(4, 4)]),
    ),
}


def written_part(dump):
    (found,) = [(call, value) for call in dump.records() for value in call.outputs if value.path == "written"]
    return found


@pytest.mark.parametrize("task", ["tensor", "check"])
@pytest.mark.parametrize("kind", WRITES)
def test_an_indexed_write_is_read_back(kind, task, record):
    (write, expected), cache, plain = WRITES[kind], torch.full((6, 4), 7.0), torch.full((6, 4), 7.0)
    dump = record(None, lambda: write(cache), task=task)
    call, part = written_part(dump)
    write(plain)
    assert dump.complete and torch.equal(cache, plain)
    assert (part.status, part.written, part.producer, part.shape) == ("measured", False, call.name, expected.shape)
    assert part.norm == pytest.approx(expected.norm().item())
    assert task == "check" or torch.equal(part.tensor(), expected)
    assert call.outputs[0].status == "deferred"


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bool, torch.complex64, torch.int8])
def test_the_written_part_keeps_its_dtype(dtype, record):
    cache, rows = torch.zeros(6, 4).to(dtype), NEW.to(dtype)
    for index in (ROWS, torch.arange(6) < 2):
        _, part = written_part(record(None, lambda index=index: cache.index_put_((index,), rows), task="tensor"))
        assert torch.equal(part.tensor()[:2].view(torch.uint8), rows.view(torch.uint8))


def test_leftovers_in_a_cache_count_only_if_they_are_added_to(record):
    assert written_part(record(None, lambda: torch.empty(6, 4).index_copy_(0, ROWS, NEW)))[1].status == "measured"
    assert written_part(record(None, lambda: torch.empty(6, 4).index_add_(0, ROWS, NEW)))[1].status == "unverified"


@pytest.mark.slow
def test_reading_back_never_waits_for_a_device(tmp_path):
    pytest.importorskip("tests.fake_npu")
    source = """
    import threading, torch, npu_probe
    from tests import fake_npu

    log = fake_npu.install()
    small, large = torch.zeros(6, 4).to("npu"), torch.zeros(1 << 17, 4).to("npu")
    rows, one = torch.tensor([5, 1]).to("npu"), torch.ones(()).to("npu")
    masks = [(torch.arange(size) < 2).to("npu") for size in (6, 4, 1 << 17)]
    log.clear()
    with npu_probe.capture(None, "dump"):
        large.index_put_((rows,), one)
        small.index_put_((masks[0],), one)
        small.index_put_((masks[0], masks[1]), one)
        large.index_put_((masks[2],), one)
        assert not log.blocking_on(threading.current_thread())
    assert log.launches.count("aten.index.Tensor") == 1
    found = [[(v.path, v.nan_count == 0) for v in call.outputs] for call in npu_probe.load("dump").records()]
    read_back = [("self", False), ("written", True)]
    assert found == [read_back, read_back, [("self", True)], [("self", False)]], found
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize("then", ["returned", "read"])
def test_unwritten_memory_is_measured_when_it_is_used(then, record):
    def forward(_, x):
        out = torch.empty_like(x)
        out.view(-1)
        return out if then == "returned" else out.exp()

    model, x = Fn(forward), torch.ones(4, 4)
    dump = record(model, lambda: model(x))
    used = only(dump, kind="module").outputs[0] if then == "returned" else only(dump, "exp").inputs[0]
    assert (used.status, used.fingerprint is None, used.unseen_write) == ("uninitialised", False, False)
    assert [only(dump, op).outputs[0].fingerprint for op in ("empty_like", "view")] == [None, None]


def test_leftovers_that_a_module_returns_do_not_stop_the_run(record):
    def forward(_):
        out = torch.empty(8)
        out.numpy()[:] = math.nan  # what the allocator might have left there
        out[:2] = 1
        return out

    model = Fn(forward)
    result = only(record(model, model, on_nonfinite="raise"), kind="module").outputs[0]
    assert (result.status, result.nan_count) == ("uninitialised", 6)


@torch.library.custom_op("test_writes::scale", mutates_args=("out",))
def scale(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, clobber: str) -> None:
    out.numpy()[:] = x.numpy() * 2
    {"x": x, "weight": weight, "none": out}[clobber].detach().numpy()[0] = 5


@pytest.mark.parametrize("clobber", ["x", "weight", "none"])
@torch.no_grad()
def test_an_undeclared_write_is_a_result_of_its_operator(clobber, record):
    x, weight, out = torch.ones(4), nn.Parameter(torch.ones(4)), torch.zeros(4)
    dump = record(None, lambda: (scale(x, weight, out, clobber), x + weight))
    call = only(dump, "scale")
    changed = [clobber] * (clobber != "none")
    assert [value.path for value in call.outputs if value.written] == ["out", *changed]
    assert [value.path for value in call.inputs if value.written] == [*changed, "out"]
    assert (call.outputs[-1].max, "undeclared" in call.flags) == (5, bool(changed))
    assert not any(value.unseen_write for value in only(dump, "aten.add").inputs)


@torch.no_grad()
def test_a_declared_write_through_another_argument_is_not_undeclared(record):
    x = torch.ones(4)
    assert not find(record(None, lambda: scale(x, torch.ones(4), x, "none")), "scale")[0].flags
