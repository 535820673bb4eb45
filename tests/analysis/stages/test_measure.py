"""Distances, the precision of two runs, a loss scale and padding."""

import math

import pytest
import torch

from npu_probe.analysis.distance import Distances, Special
from npu_probe.analysis.measure.precision import precision_of
from npu_probe.numerics.dtypes import UNITS
from tests.analysis.stages.support import X, backward, forward, measured, module_call, net
from tests.cases.workloads import Fn

NOISE = torch.randn(X.shape, generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize(("task", "tolerance"), [("tensor", 1e-5), ("statistics", 0.3)])
def test_the_distance_is_the_norm_of_the_difference_from_either_side(task, tolerance, contents):
    a, b = contents(X + NOISE / 100, X, task=task)
    there, back = Distances().between(a, b), Distances().between(b, a)
    assert there.absolute == pytest.approx(NOISE.norm().item() / 100, rel=tolerance)
    assert there.symmetric == pytest.approx(back.symmetric) and there.exact == (task == "tensor")


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_differences_that_no_number_measures(task, contents):
    def masked(value):
        return X.masked_fill(X < -1, value)

    plain, zeros, short, nan, infinite, huge = contents(
        X, X * 0, X[:3], masked(math.nan), masked(-math.inf), masked(torch.finfo(X.dtype).min), task=task
    )
    between = Distances().between
    assert between(zeros, plain).symmetric == between(plain, zeros).symmetric == math.inf
    assert between(short, plain).special is Special.SHAPE
    assert between(nan, infinite).special is between(infinite, plain).special is Special.NONFINITE
    assert between(huge, plain).special is Special.MASK
    assert between(huge, infinite).symmetric == 0


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_an_update_is_measured_without_the_parameter_that_it_moves(task, contents):
    before, half, whole = contents(X, X + NOISE / 2000, X + NOISE / 1000, task=task)
    update = Distances().of_updates((before, before), (half, whole))
    assert update.error == pytest.approx(0.5, rel=0.01) and update.resize == pytest.approx(0.5, rel=0.01)


def test_a_run_may_round_as_its_prevailing_dtype_does_and_no_more(view):
    wide, narrow = view(*forward(net())), view(*forward(net(dtype=torch.bfloat16)))
    lone = view(*forward(net(lambda x: x.bfloat16().tanh().float())))
    model, run = forward(net())
    mixed = view(model, torch.autocast("cpu", torch.bfloat16)(run))
    units = [precision_of(each, wide).unit for each in (wide, lone, narrow, mixed)]
    assert units == [UNITS["float32"], UNITS["float32"], UNITS["bfloat16"], UNITS["bfloat16"]]
    assert precision_of(mixed, wide).same_weights and not precision_of(narrow, wide).same_weights


def test_a_large_factor_on_the_loss_is_a_scale_and_a_small_one_is_not(view):
    plain = view(*backward(net()), level="L0")
    scaled, averaged = (measured(view(*backward(net(), factor), level="L0"), plain) for factor in (1024.0, 4.0))
    assert scaled.loss_scale.scales == (1024.0, 1.0) and not scaled.loss_scale.confirmed
    value, other = scaled.pairing.pairs[module_call(scaled.target, "first", "backward")].outputs[0]
    assert scaled.distances.between(value.content, other.content).symmetric < 1e-6
    assert averaged.loss_scale is None


def test_padded_rows_are_left_out_of_saved_tensors(view):
    mask, x = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]), X[:8].view(2, 4, 32)

    def run(fill, task):
        model = Fn(lambda _, x, mask: x.masked_fill(mask[..., None] == 0, fill))
        return view(model, lambda: model(x, mask), task=task)

    for task, expected in (("tensor", 0.0), ("statistics", None)):
        step = measured(run(1.0, task), run(2.0, task))
        root = module_call(step.target, "")
        value, other = (each.content for each in step.pairing.pairs[root].outputs[0])
        real = step.padding.real_rows(root.root, value, other)
        assert step.distances.between(value, other).absolute > 1 and (real and real.absolute) == expected
