"""Single rules of blame, each on the smallest model that shows it."""

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe.analysis.align.view import view_of
from npu_probe.analysis.explain.coverage import call_outcome
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.outcomes import Kind
from npu_probe.analysis.step_comparison import Tolerance, compare_step
from tests.cases.workloads import Fn

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))
LEVELS = ["L0", "L1", "mix"]


@pytest.fixture
def dump(record):
    """dump(body, k) records `body(y, k)` inside a module, where y is the result of a linear layer."""

    def dump(body, k, dtype=torch.float32, backward=False, **options):
        torch.manual_seed(0)
        model = Fn(lambda self, x: body(self.fc(x), k), fc=nn.Linear(8, 8)).to(dtype)
        x = X.to(dtype)
        return record(model, lambda: model(x).sum().backward() if backward else model(x), **options)

    return dump


@pytest.fixture
def compare(dump):
    def compare(body, k=1, dtype=torch.float32, **options):
        return npu_probe.compare(dump(body, k, dtype, **options), dump(body, 0, **options))

    return compare


def compared(target, reference, **options):
    return compare_step(view_of(target, 0, 0), view_of(reference, 0, 0), Drift(), **options)


def step(target, reference, **options):
    return compared(target, reference, **options).result


@pytest.mark.parametrize("level", LEVELS)
def test_empty_memory_that_is_not_read_excuses_nothing(level, compare):
    def scores(y, k):
        return torch.baddbmm(torch.empty(1, 4, 4), y[None], y.T[None], beta=0, alpha=1.0 + k).softmax(-1)

    assert compare(scores, level=level).verdict == "diverged"
    assert compare(scores, 0, level=level).verdict == "identical"


@pytest.mark.parametrize("level", LEVELS)
def test_result_that_differs_behind_empty_memory_is_no_pass(level, compare):
    def scattered(y, k):
        filled = torch.empty_like(y)
        filled[torch.arange(4).roll(k)] = y
        return filled.tanh()

    def masked(y, k):
        return torch.empty_like(y).masked_fill_(y > 0, 1.0).masked_fill_(y <= 0, 2.0 + k).tanh()

    for body in (scattered, masked):
        assert compare(body, level=level).verdict in ("diverged", "inconclusive")


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_results_that_are_not_tensors(level, compare):
    def number(y, k):
        return y.detach().abs().sum().item() * (1 + k)

    (culprit,) = compare(number, level=level).culprits
    assert (culprit.cause, culprit.error) == ("result", pytest.approx(1.0))
    assert compare(number, 0, level=level).verdict == "identical"
    assert compare(number, 0, torch.bfloat16, level=level).verdict == "rounding"
    assert "no against yes" in compare(lambda y, k: (y, ["yes", "no"][k]), level=level).culprits[0].detail
    assert compare(lambda y, k: iter([y * (1 + k)]), 0, level=level).verdict == "inconclusive"


@pytest.mark.parametrize("level", ["debug", "mix"])
def test_saved_values(level, compare):
    def saves(what):
        return lambda y, k: npu_probe.save("it", what(y, k)) or y

    deep = saves(lambda y, k: (y * 3).sin().mul(1 + k))
    assert compare(deep, 0, torch.bfloat16, level=level).verdict == "rounding"
    assert compare(deep, 1, torch.bfloat16, level=level).verdict == "diverged"
    for plain in (lambda y, k: 0.5 + k, lambda y, k: {"y": y, "count": 1000 + k}, lambda y, k: ["a", "ab"[k]]):
        assert [culprit.cause for culprit in compare(saves(plain), level=level).culprits] == ["result"]
        assert compare(saves(plain), 0, level=level).verdict == "identical"
    assert compare(saves(lambda y, k: {f"key{k}": 1}), level="debug").verdict == "inconclusive"


@pytest.mark.parametrize("level", LEVELS)
def test_last_view(level, compare):
    for body in (lambda y, k: y[:, k : k + 4], lambda y, k: y.view(2, 4, 4).permute(0, 1 + k, 2 - k)):
        assert compare(body, level=level).verdict == "diverged"
        assert compare(body, 0, level=level).verdict == "identical"
    one_sided = compare(lambda y, k: (y @ y.exp().T).T if k else y @ y.exp().T, level=level)
    assert one_sided.verdict in ("diverged", "inconclusive")


def test_work_in_backward_with_gradients_on_is_not_taken_for_a_repeat(record):
    def dump(curve):
        class Last(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.sin())
            backward = staticmethod(torch.enable_grad()(lambda ctx, grad: curve(grad)))

        model, x = Fn(lambda _, x: Last.apply(x)), X.clone().requires_grad_()
        return record(model, lambda: model(x).backward(X), level="L1")

    assert npu_probe.compare(dump(torch.tanh), dump(torch.exp)).verdict in ("diverged", "inconclusive")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_update_is_judged_by_its_size_at_l0(dtype, record):
    class Overshoots(torch.optim.Adam):
        factor = 1

        def step(self):
            self.param_groups[0]["lr"] *= self.factor
            super().step()

    def dump(factor, dtype):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 8)).to(dtype)  # 0.bias is all noise
        optimizer = Overshoots(model.parameters(), lr=0.02)
        optimizer.factor = factor
        return record(model, lambda: (model(X.to(dtype)).sin().sum().backward(), optimizer.step()), level="L0")

    reference = dump(1, torch.float64)
    assert npu_probe.compare(dump(1, dtype), reference).verdict == "rounding"
    assert npu_probe.compare(dump(4, dtype), reference).culprits[0].phase == "optimizer"


def test_mask_in_two_forms_hides_no_bug_in_attention(compare):
    def attention(y, k):
        q, seen = y[None, None], torch.ones(4, 4).tril().bool()
        if k:
            return nn.functional.scaled_dot_product_attention(q, q, q, seen, scale=k / 8**0.5)
        return (q @ q.mT / 8**0.5 + torch.where(seen, 0.0, -torch.inf)).softmax(-1) @ q

    assert compare(attention, 1).verdict == "rounding"
    assert compare(attention, 1.5).verdict == "diverged"


def nudged(y, k):
    return y.tanh() + k * y.flip(0)


def test_exact_blames_the_first_bit_and_nothing_else(dump):
    target, reference = (dump(nudged, k, backward=True, level="L0") for k in (1e-6, 0.0))
    assert step(target, reference).culprits == []
    (culprit,) = step(target, reference, tolerance=Tolerance(exact=True)).culprits
    assert (culprit.cause, culprit.phase) == ("bits", "forward")
    assert step(reference, reference, tolerance=Tolerance(exact=True)).culprits == []


def test_noise_run_raises_what_is_allowed(dump):
    reference, noise, alike, worse = (dump(nudged, k, level="L0") for k in (0.0, 1e-3, 2e-3, 1e-1))
    assert step(alike, reference).culprits
    assert not step(alike, reference, noise=view_of(noise, 0, 0)).culprits
    assert step(worse, reference, noise=view_of(noise, 0, 0)).culprits


def test_details_and_close_calls(dump):
    reference = dump(nudged, 0.0, level="L0")
    far = compared(dump(nudged, 1e-2, level="L0"), reference)
    linear, root = (call_outcome(pair, far.judgement) for pair in far.measured.pairing.pairs.values())
    assert (linear.kind, root.kind, far.result.unsettled) == (Kind.EQUAL, Kind.OVER, [])
    assert root.error == pytest.approx(far.result.culprits[0].error, rel=0.05)
    near = step(dump(nudged, 1e-2 * root.allowed / root.error, level="L0"), reference)
    assert near.unsettled == ["Fn:forward"]


@pytest.mark.parametrize(("status", "causes"), [("uninitialised", []), ("measured", ["shape"])])
def test_the_size_of_a_kernels_scratch_result_is_no_fault(record, status, causes):
    """An LSTM's workspace is smaller in bf16, but only on some processors. So the size is changed here."""
    model, bags = nn.EmbeddingBag(8, 4), torch.tensor([[0, 1, 2], [3, 4, 5]])
    runs = [record(model, lambda: model(bags), level="L1") for _ in range(2)]
    target, reference = (view_of(run, 0, 0) for run in runs)
    kernel = next(each for each in target.records if "embedding_bag" in each.op)
    next(value for value in kernel.outputs if value.status == status).content.line.shape = (99,)
    result = compare_step(target, reference, Drift()).result
    assert [culprit.cause for culprit in result.culprits] == causes
