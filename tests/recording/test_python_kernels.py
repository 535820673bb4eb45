"""Custom operators whose kernels are Python: the operators inside get records, and the run keeps its bits."""

import contextlib
import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import npu_probe
from tests.cases.workloads import Fn
from tests.support import find, only

_library = torch.library.Library("kernels", "FRAGMENT")


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not len(a):
        raise ValueError("no rows")
    return torch.nn.functional.linear(a, b).float().sin() + torch.rand(())


def _without_autocast(a, b):
    with torch.autocast("cpu", enabled=False):
        return product(a, b)


def _defined(name, key, kernel=_product):
    _library.define(f"{name}(Tensor a, Tensor b) -> Tensor")
    _library.impl(name, kernel, key)
    return getattr(torch.ops.kernels, name)


product = torch.library.custom_op("kernels::product", _product, mutates_args=())
product.register_autograd(lambda _, grad: (product(grad, grad), None))
product.register_fake(lambda a, b: a.new_empty(len(a), len(b)))


@torch.library.custom_op("kernels::product_into", mutates_args=("out",))
def product_into(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(product(a, b))


@torch.library.custom_op("kernels::noise", mutates_args=())
def noise(size: int) -> torch.Tensor:
    return torch.rand(size, size).sin()


def filled(a, b):
    out = torch.empty(4, 4)
    product_into(a.detach(), b, out)
    return out + (0 if out.is_inference() else out._version)


def _with_kernel_for(key, kernel=torch.library.fallthrough_kernel):
    op = _defined(f"with_{key}", "CPU")
    _library.impl(f"with_{key}", kernel, key)
    return op


_library.define("named_keyset(Tensor a, *, Tensor keyset) -> Tensor")
_library.impl("named_keyset", lambda a, *, keyset: _product(a, keyset), "CPU")
on_cpu, composite = _defined("on_cpu", "CPU"), _defined("composite", "CompositeImplicitAutograd")
CALLS = {
    "custom_op": product,
    "no autograd kernel": on_cpu,
    "composite": composite,
    "nested and mutating": filled,
    "autocast off in a kernel": _defined("exact", "CPU", _without_autocast),
    "no tensor": lambda a, _: a + noise(4),
    "autograd falls through": _with_kernel_for("Autograd"),
    "autocast falls through": _with_kernel_for("AutocastCPU"),
    "autograd kernel of another device": _with_kernel_for("AutogradCUDA", _product),
    "argument named keyset": lambda a, b: torch.ops.kernels.named_keyset(a, keyset=b),
    "conjugate": lambda a, b: on_cpu((a * 1j).conj().imag, b),
}
CONTEXTS = {
    "autograd": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "another mode": lambda: FlopCounterMode(display=False),
}


def outcome(call, context, autocast):
    torch.manual_seed(0)
    a, b = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4)
    with context(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        result = call(a, b)
    if result.requires_grad:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own, of an operator with no autograd kernel
            result.backward(result.detach())
    return result, result.requires_grad, a.grad, torch.get_rng_state()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("call", CALLS)
def test_the_inside_is_recorded_and_the_run_keeps_its_bits(record, call, context, autocast):
    arguments, seen = (CALLS[call], CONTEXTS[context], autocast), []
    run = record(None, lambda: seen.append(outcome(*arguments)))
    torch.testing.assert_close(seen[0], outcome(*arguments), rtol=0, atol=0)
    assert run.complete and not run.warnings and ".sin()" in only(run, "aten.sin.", phase="forward").code


def test_a_watch_at_l0_leaves_a_kernel_its_autocast(tmp_path):
    with npu_probe.capture(tmp_path, level="L0") as probe:
        probe.watch(watched := torch.ones(1), "watched")
        seen = outcome(product, torch.no_grad, True)
        watched.add_(1)
    torch.testing.assert_close(seen, outcome(product, torch.no_grad, True), rtol=0, atol=0)


def test_a_kernel_that_backward_calls_is_of_that_phase(record):
    model = Fn(lambda _, a, b: product(a, b))
    run = record(model, lambda: outcome(model, contextlib.nullcontext, False))
    assert [each.phase for each in find(run, "aten.sin.")] == ["forward", "backward"]


@pytest.mark.filterwarnings("ignore::npu_probe.ProbeWarning")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_inside_a_compiled_graph(record, backend):
    compiled, seen = torch.compile(lambda a, b: product(product(a, b), b), backend=backend, fullgraph=True), []
    run = record(None, lambda: seen.append(outcome(compiled, torch.no_grad, False)))
    torch.testing.assert_close(seen[0], outcome(compiled, torch.no_grad, False), rtol=0, atol=0)
    assert len(find(run, "aten.sin.")) == 2 and not any("subclass" in each for each in run.warnings)


def test_recording_goes_on_after_a_kernel_has_raised(record):
    def run():
        with pytest.raises(ValueError, match="no rows"):
            product(torch.ones(0, 2), torch.ones(2, 2))
        torch.ones(2).cos()

    dump = record(None, run)
    assert "raised" in only(dump, "product").flags and only(dump, "cos")
    assert not torch._C._len_torch_dispatch_stack()


def test_a_step_may_begin_inside_a_kernel(record):
    layer = torch.nn.Linear(2, 2)
    _library.define("calls_a_model(Tensor x) -> Tensor")
    _library.impl("calls_a_model", layer, "CPU")

    def run():
        for _ in range(5):
            torch.ops.kernels.calls_a_model(torch.ones(1, 2)).cos()

    dump = record(layer, torch.no_grad()(run), step_on="forward", steps=[0, 2, 3])
    assert [each.step for each in find(dump, "aten.addmm")] == [0, 2, 3] and dump.complete
    assert not torch._C._len_torch_dispatch_stack()


def test_the_dump_says_when_a_kernel_was_not_entered(record):
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.ones(2, 2), torch.ones(2, 2))
    assert "inside kernels.product.default have no records" in " ".join(
        record(None, lambda: product(pair, pair)).warnings
    )
