import itertools
import statistics

import msgspec
import numpy as np
import pytest
import torch

from npu_probe.summary import native, operators
from npu_probe.summary.measure import Placement, summarize
from npu_probe.summary.model import SKETCH_FLOOR, Summary, sketch_distance, sketch_vector
from tests.summary.support import PATHS, needs_kernel, normal, small_chunks, summary_of, with_specials

PLACES = {
    "channel": lambda trial: (slice(None), trial),
    "row": lambda trial: (trial, slice(None)),
    "element": lambda trial: (2 * trial, trial),
    "everywhere": lambda trial: (slice(None), slice(None)),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("shape", [(128, 64), (100, 768), (80, 4096)])
@pytest.mark.parametrize("place", PLACES)
def test_estimates_the_error(place, shape, constant, masked):
    x = normal(*shape)
    if masked:
        x = x.masked_fill(torch.ones(shape, dtype=torch.bool).triu(40), torch.finfo().min)
    reference, ratios = summary_of(x), []
    for trial in range(32):
        y, where = x.clone(), PLACES[place](trial)
        y[where] += 0.1 if constant else 0.1 * normal(*y[where].shape, seed=trial + 1)
        ratios.append(sketch_distance(summary_of(y), reference) / (y - x).norm().item())
    assert 0.6 < min(ratios) <= max(ratios) < 1.5
    assert 0.75 < statistics.median(ratios) < 1.25


def test_sees_a_permutation_and_a_flipped_sign():
    x = normal(256, 256)
    for y in (x.t(), -x, x.roll(1, 0), x.roll(64, 1)):
        assert sketch_distance(summary_of(x), summary_of(y)) == pytest.approx((x - y).norm().item(), rel=0.35)


def test_subtracts_across_dtypes():
    x = normal(300, 300)
    half = x.bfloat16()
    assert summary_of(half).sketch == summary_of(half.float()).sketch
    assert sketch_distance(summary_of(x), summary_of(half)) == pytest.approx((x - half).norm().item(), rel=0.35)


@pytest.mark.parametrize("path", PATHS)
def test_all_kinds_of_mask_are_left_out_alike(path):
    x, where = normal(70, 70).half(), torch.ones(70, 70, dtype=torch.bool).triu(1)
    fills = (-65504, -1e9, torch.finfo().min, -torch.inf, torch.nan, torch.finfo().max)
    first = summary_of(x.masked_fill(where, -65504), path)
    assert first.masked_count == where.sum()
    for fill in fills:
        other = summary_of(x.float().masked_fill(where, fill), path)
        assert (other.sketch, other.left_out) == (first.sketch, first.left_out)
        # A GPU's thread takes more elements of a narrower dtype, and so adds the squares in another order.
        assert other.sketch_norm == pytest.approx(first.sketch_norm, rel=2e-7 * (path == "triton-gpu"), abs=0)
    assert summary_of(x.masked_fill(where.t(), -65504), path).left_out != first.left_out
    assert summary_of(x, path).left_out is None


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_edges_of_the_mask_rule(path, dtype):
    edges = torch.tensor([-60000, 2.0**100], dtype=dtype)
    assert summary_of(edges, path).masked_count == 2
    assert summary_of(edges.nextafter(torch.zeros_like(edges)), path).masked_count == 0


@pytest.mark.parametrize("path", PATHS)
def test_integers_have_no_masks(path):
    summary = summary_of(torch.tensor([-(10**9), 3]), path)
    assert (summary.masked_count, summary.left_out, summary.sketch_norm) == (0, None, pytest.approx(1e9))


def assert_add_up(whole, shards):
    expected = summary_of(whole)
    for path in ("native", "portable", "operators") if native.AVAILABLE else ("operators",):
        with small_chunks():
            total = sum(sketch_vector(summary_of(shard, path, placement)) for shard, placement in shards)
        assert np.linalg.norm(total - sketch_vector(expected)) <= SKETCH_FLOOR * expected.sketch_norm, path


@pytest.mark.parametrize("dim", range(3))
@pytest.mark.parametrize("shape", [(5, 7, 11), (3, 300, 301)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64])
def test_boxes_add_up(dtype, shape, dim):
    x = (10 * normal(*shape)).to(dtype)
    x = with_specials(x) if dtype.is_floating_point else x
    edges = [0, 1, 1, shape[dim] - 1, shape[dim]]
    shards = [
        (x.narrow(dim, first, last - first), Placement(shape, [first * (d == dim) for d in range(3)]))
        for first, last in itertools.pairwise(edges)
    ]
    assert_add_up(x, shards)


def test_flat_ranges_add_up():
    x = normal(500, 500)
    ranges = [(0, 13), (13, 65536), (65536, 200_001), (200_001, 250_000)]
    assert_add_up(x, [(x.view(-1)[first:last], Placement((x.numel(),), (first,))) for first, last in ranges])


@pytest.mark.parametrize("path", PATHS)
def test_a_placement_changes_only_the_sketch(path):
    x = with_specials(normal(20, 30))
    plain, placed = summary_of(x, path), summary_of(x, path, Placement((2**20, 2**14), (2**19, 7)))
    assert placed.sketch != plain.sketch
    assert msgspec.structs.replace(placed, sketch=plain.sketch) == plain


@needs_kernel
def test_the_kernel_summarises_a_shard_without_torchs_operators(monkeypatch):
    monkeypatch.delattr(operators, "reduce")
    assert summary_of(normal(20, 30), placement=Placement((40, 90), (20, 30))).sketch is not None


@pytest.mark.parametrize("placement", [Placement((4, 4), (3, 0)), Placement((4, 4), (0,)), Placement((4, 4), (-1, 0))])
def test_a_box_outside_the_tensor_is_refused(placement):
    with pytest.raises(ValueError, match="does not lie within"):
        summarize(torch.zeros(2, 4), placement)


def test_no_distance_without_both_sketches():
    assert sketch_distance(summary_of(torch.ones(3)), Summary()) is None
