"""The Triton kernel's plans on the host, its results in the interpreter, and both on a real device."""

import dataclasses
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks import kernel as benchmark
from npu_probe.errors import ProbeWarning
from npu_probe.summary import fused, fused_format, fused_trial, layout, rows
from npu_probe.summary.constants import Constants, constants_for
from npu_probe.summary.definition import PAGE
from npu_probe.summary.measure import Placement
from npu_probe.summary.model import sketch_vector
from npu_probe.summary.partials import Partials
from tests.summary import interpreter
from tests.summary.support import assert_agree, fused_summary, normal, random_bits, summary_of, with_specials
from tests.summary.test_paths import random_view

CPU = torch.device("cpu")
DTYPES = [*fused._FLOATS, *fused._INTEGERS]
TUNINGS = pytest.mark.parametrize("tuning", [fused.GPU, fused.ASCEND], ids=["gpu", "ascend"])


def planned(shape, strides=None, place=None, rows=False, dtype=torch.bfloat16, tuning=fused.GPU):
    return fused.lay_out(dtype, shape, strides or tuple(layout.row_major_strides(shape)), place, rows, tuning)


@TUNINGS
def test_any_size_has_one_variant_and_a_legal_grid(tuning):
    launches = [planned((count,), tuning=tuning) for count in (1, 16, 4097, 2**21, 2**31, 2**36 + 1)]
    assert len({launch.variant for launch in launches}) == 1
    assert [launch.programs for launch in launches[-2:]] == [min(65535, launches[-2].spans), 65535]
    assert launches[3].programs >= tuning.spans
    assert launches[-1].nbytes < 0.02 * 2 * 2**36
    assert all(launch.nbytes % 64 == 0 for launch in launches)


def test_loads_whole_vectors_only_where_every_run_is_aligned():
    runs = {(64, 1): 0, (128, 1): 16, (0, 1): 16, (72, 1): 1, (128, 2): 1, (1, 8): 1}
    assert {strides: planned((8, 64), strides).variant.RUN for strides in runs} == runs


def test_whole_pages_of_a_larger_tensor_are_read_once():
    assert not planned((8, PAGE), place=((PAGE, 1), 8 * PAGE)).variant.SHARD
    assert planned((8, PAGE), place=((2 * PAGE, 1), 0)).variant.SHARD


def test_leaves_the_rest_to_torchs_operators():
    assert planned((4,), dtype=torch.float64) is None
    assert planned((0, 4)) is None
    assert planned((4, 4), dtype=torch.int32, rows=True) is None
    assert planned((2,) * 5, (1, 2, 4, 8, 16)) is None
    assert planned((2**31,), (2,)) is None
    assert planned((2**20, 1), place=((8, 1), 3)) is None
    assert fused.plan(torch.ones(4), None) is None
    assert "not written for cpu" in fused.trial(CPU, constants_for(CPU))


def test_a_launch_refuses_what_it_was_not_planned_for():
    launch, x = planned((8, 8)), torch.ones(8, 8, dtype=torch.bfloat16)
    out = torch.empty(launch.nbytes, dtype=torch.uint8)
    for arguments in ((x[1:], out), (x.t(), out), (x.float(), out), (x, out[64:])):
        with pytest.raises(ValueError, match="but the plan is for"):
            launch.run(*arguments, constants_for(CPU))
    x.untyped_storage().resize_(0)
    with pytest.raises(BufferError):
        launch.run(x, out, constants_for(CPU))


def test_a_kernel_that_does_not_build_is_never_launched(monkeypatch, request):
    def broken():
        raise ImportError("some context\nno libcuda")

    monkeypatch.setitem(fused.TUNINGS, "cpu", fused.GPU)
    monkeypatch.setattr(fused, "is_installed", lambda: True)
    monkeypatch.setattr(fused, "_kernel", broken)
    for cached in (fused._build, fused._report):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    assert fused.trial(CPU, constants_for(CPU)).endswith("bfloat16 on cpu (ImportError: no libcuda)")
    with pytest.warns(ProbeWarning, match="no libcuda") as caught:
        assert [fused.plan(torch.ones(size), None) for size in (4, 5)] == [None, None]
    assert len(caught) == 1


def test_a_placeholder_is_not_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", type(sys)("triton"))
    assert not fused.is_installed.__wrapped__()


def test_an_old_triton_is_not_asked_to_compile_for_cuda(monkeypatch):
    monkeypatch.setattr(fused, "_version", lambda: (3, 3))
    error = fused._build.__wrapped__(torch.device("cuda"), planned((8,)).variant, True)
    assert error == "the kernel needs Triton 3.4 or later on CUDA"


def check_layouts(dtype, device, views, most):
    rng = random.Random(str(dtype))
    while views:
        x = random_view(dtype, rng)
        storage = torch.empty(0, dtype=dtype).set_(x.untyped_storage()).to(device)
        there = storage.as_strided(x.shape, x.stride(), x.storage_offset())
        if x.numel() <= most and x.dim() <= 4:
            views -= 1
            assert_agree(fused_summary(there), summary_of(x), x.numel())


SHARDS = [
    ((5000,), (10**6,), (PAGE - 77,)),
    ((9000,), (10**6,), (3 * PAGE,)),
    ((20, 128), (40, 2**14), (20, 256)),
    ((3, 5, 70), (4, 2**20, 2**14 + 1), (1, 2**19, 7)),
    ((2, 3, 2, 9), (4, 4, 300, 301), (1, 1, 1, 1)),
    ((30, 1), (30, 4), (0, 3)),
]


def check_shard(shape, whole, offsets, device):
    x, placement = with_specials(normal(*shape)).bfloat16(), Placement(whole, offsets)
    assert_agree(fused_summary(x.to(device), placement), summary_of(x, placement=placement), x.numel())


def check_rows(view, shape, device):
    x = with_specials(normal(*shape))
    x[-1] *= 1e25
    x[0] *= 1e-30
    launch, data = interpreter.launched(view(x.to(device)), rows=True)
    found, expected = launch.row_sketches(data), rows.sketch_array(view(x).numpy())
    assert found.shape == expected.shape == rows.sketched_shape(view(x).shape)
    assert (np.abs(found - expected) <= 2e-6 * expected[..., rows.NORM, None]).all()
    assert_agree(launch.finish(data), summary_of(view(x)), view(x).numel())


ROWS = [
    (lambda x: x, (2, 17_001)),
    (lambda x: x[:, 16:48], (3, 64)),
    (lambda x: x.transpose(1, 2), (2, 2, 3, 32)),
    (lambda x: x, (2, 1, 3, 16)),
]


@pytest.mark.skipif(not interpreter.IS_ON, reason="test_triton.py runs these in a process of their own")
class TestInterpreted:
    @pytest.fixture(autouse=True)
    def grids(self):
        with interpreter.interpreting(fused.GPU) as grids:
            yield grids

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_any_layout(self, dtype, grids):
        check_layouts(dtype, CPU, 6, 10_000)
        assert len(grids) == 6

    @pytest.mark.parametrize(("shape", "whole", "offsets"), SHARDS)
    def test_shards(self, shape, whole, offsets):
        check_shard(shape, whole, offsets, CPU)

    @pytest.mark.parametrize(("view", "shape"), ROWS)
    def test_rows_beside_the_summary(self, view, shape):
        check_rows(view, shape, CPU)

    @TUNINGS
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
    def test_long_spans_and_more_work_than_programs(self, dtype, tuning):
        x = (normal(2 * PAGE + 5000 if tuning is fused.GPU else 40_000) * 20).to(dtype)
        if dtype.is_floating_point:
            x[[5000, 30_000, -1]] = torch.tensor([torch.nan, -1e9, torch.inf], dtype=dtype)
        with interpreter.interpreting(tuning._replace(spans=1, programs=2)) as grids:
            assert_agree(fused_summary(x), summary_of(x), x.numel())
        assert grids == [2]

    def test_every_edge(self):
        for count in (edge + step for edge in (16, 1024, 2048, 4096) for step in (-1, 0, 1)):
            x = random_bits(count, torch.float16, count)
            assert_agree(fused_summary(x), summary_of(x), count)

    @pytest.mark.parametrize(
        "view", [lambda x: x, lambda x: x[:, 16:], lambda x: x[:, 1:]], ids=["dense", "runs", "scattered"]
    )
    def test_the_end_of_a_tensor_of_more_than_four_billion_elements(self, view, monkeypatch):
        x = view(torch.empty(2**20 + 2**15, 4096, dtype=torch.int8))  # memory is taken only where it is touched
        x[-6:] = random_bits(x[-6:].numel(), torch.int8).view(6, -1)
        launch = fused.plan(x, None)
        assert x.numel() > 2**32 and launch.programs == 65535
        builder, span = interpreter._interpreter().interpreter_builder, launch.scalars.tiles * launch.variant.STEP
        monkeypatch.setattr(builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", (launch.spans - 1, 0, 0)))
        out = torch.empty(launch.nbytes, dtype=torch.uint8)
        dataclasses.replace(launch, programs=1).run(x, out, constants_for(CPU))
        record = out.numpy()[: launch.spans * launch.record.itemsize].view(launch.record)[-1]
        last = x[-6:].flatten()[-(x.numel() - (launch.spans - 1) * span) :]
        total = fused_format.Totals(*record["sums"][64:]).total
        assert (total, record["low"], record["high"]) == (last.sum(), last.min(), last.max())
        placement = Placement((x.numel(),), (x.numel() - len(last),))
        assert record["sums"][:64].tolist() == sketch_vector(summary_of(last, placement=placement)).tolist()
        hashes = fused_format.block_sums(record["hashes"], launch.variant.STEP, len(last))
        assert Partials(hashes=[hashes]).finish(torch.bits8, len(last)).fingerprint == summary_of(last).fingerprint

    @TUNINGS
    def test_the_trial_passes(self, tuning):
        with interpreter.interpreting(tuning):
            assert fused.trial(CPU, constants_for(CPU)) is None

    @pytest.mark.parametrize(
        ("table", "fault"),
        [("keys", "fingerprint"), ("packed_pattern", "wrong sketch"), ("column_signs", "row sketches")],
    )
    def test_the_trial_sees_a_wrong_result(self, table, fault, monkeypatch):
        constants, case = Constants(CPU), fused_trial.cases()[1]
        setattr(constants, table, getattr(constants, table).roll(2))
        monkeypatch.setattr(fused_trial, "cases", lambda: [case])
        assert fault in fused.trial(CPU, constants)

    def test_the_trial_sees_a_kernel_that_wrote_nothing(self, monkeypatch):
        monkeypatch.setattr(fused, "enqueue", lambda programs, x, out, *rest: out.fill_(-1))
        assert "the Triton kernel gives" in fused.trial(CPU, constants_for(CPU))

    def test_the_benchmark_runs(self, capsys):
        benchmark.main(["--device", "cpu", "--megabytes", "0.004", "--launches", "1", "--rounds", "1"])
        assert capsys.readouterr().out.count("%") == len(benchmark.CASES)

    def test_triton_is_imported_only_on_use(self):
        code = "import sys, npu_probe.summary.fused as f; assert f.is_installed() and 'triton' not in sys.modules"
        subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.accelerator
@pytest.mark.skipif(not (torch.accelerator.is_available() and fused.is_installed()), reason="needs a device and Triton")
class TestOnADevice:
    @pytest.fixture
    def device(self):
        return torch.empty(1, device=torch.accelerator.current_accelerator()).device

    def test_the_trial_passes(self, device):
        assert fused.trial(device, constants_for(device)) is None

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_any_layout(self, dtype, device):
        check_layouts(dtype, device, 40, 10**6)

    @pytest.mark.parametrize(("shape", "whole", "offsets"), [*SHARDS, ((4096, 512), (4096, 4096), (0, 1024))])
    def test_shards(self, shape, whole, offsets, device):
        check_shard(shape, whole, offsets, device)

    @pytest.mark.parametrize(("view", "shape"), [*ROWS, (lambda x: x, (70_000, 48))])
    def test_rows_beside_the_summary(self, view, shape, device):
        check_rows(view, shape, device)

    @pytest.mark.parametrize("dtype", fused._FLOATS, ids=str)
    def test_many_pages(self, dtype, device):
        x = with_specials(normal(2**26 + 12_345).to(dtype))
        assert_agree(fused_summary(x.to(device)), summary_of(x), x.numel())

    def test_more_than_four_billion_elements(self, device):
        row, shape = with_specials(normal(4096)).bfloat16(), (2**20 + 1, 4096)
        assert_agree(fused_summary(row.to(device).expand(shape)), summary_of(row.expand(shape)), shape[0] * shape[1])

    def test_in_a_graph(self, device):
        runtime, host = getattr(torch, device.type), with_specials(normal(100_000))
        x, constants = torch.zeros_like(host, device=device), constants_for(device)
        launch, graph = fused.plan(x, None), getattr(runtime, f"{device.type.upper()}Graph")()
        out = torch.empty(launch.nbytes, dtype=torch.uint8, device=device)
        with runtime.graph(graph):
            launch.run(x, out, constants)
        x.copy_(host)
        graph.replay()
        assert_agree(launch.finish(out.cpu().numpy()), summary_of(host), host.numel())
