"""What recording launches and allocates on the stand-in, and which unseen writes still show though it reads less.

Run as a module: it changes its process for good.
"""

import contextlib
import math
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import npu_probe
from benchmarks.overhead import WORKLOADS
from npu_probe.storage import writer
from npu_probe.summary import fused, paths
from npu_probe.summary.measure import summarize
from npu_probe.summary.model import Summary
from npu_probe.summary.transfer import fetch
from tests import fake_npu
from tests.ascend.device_faults import wide
from tests.cases.workloads import Fn
from tests.support import only

log = fake_npu.log


def added_launches(folder, model, run, **options):
    """At most: the writer's thread is kept from taking an arena as it is, which saves the launches to reduce it."""

    def count():
        model.zero_grad()
        log.clear()
        run()
        return len(log.launches)

    own = count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "WRITE_INTERVAL", 600)
        patch.setattr(writer, "_WAKE_BYTES", 2**40)
        with npu_probe.capture(model, folder, **options):
            return own, count() - own


@contextlib.contextmanager
def counting_triton():
    """Takes the Triton kernel's path, but only counts each launch: its interpreter would need many minutes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paths, "why_no_triton", lambda device: None)
        patch.setattr(fused, "is_installed", lambda: True)
        patch.setattr(fused, "_build", lambda *_: None)
        patch.setattr(fused, "enqueue", lambda *_: log.launches.append("the Triton kernel"))
        patch.setattr(fused.Launch, "finish", lambda *_: Summary())
        yield


def most_scratch(dtype):
    """The most device memory that summaries hold at once, in full arenas or for one large tensor."""
    alive, peak = weakref.WeakValueDictionary(), [0]
    medium, large = (torch.ones(size, dtype=dtype).to("npu") for size in (2**20, 2**23))

    def note(func, args, kwargs):
        result = func(*args, **kwargs)
        if not (func.is_view or func._schema.is_mutable):
            alive.update((id(each.untyped_storage()), each.untyped_storage()) for each in tree_leaves(result))
        peak[0] = max(peak[0], sum(storage.nbytes() for storage in alive.values()))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "intercept", note)
        pending = [summarize(tensor) for tensor in [medium] * 6 + [large]]
    assert fetch(pending)[-1].max == 1
    return peak[0]


def a_value_is_summarised_once_between_the_edges_of_modules(folder):
    model, x = Fn(lambda _, x: (y := x.sin()) * y + y.view(-1)[None].view(y.shape)), wide()[1]
    summarize(x)
    own, added = added_launches(folder, model, lambda: model(x), level="L1")
    assert (own, added) == (3, 4 + 1)  # the input and three results, and clearing the arena


def scratch_memory_is_bounded(folder):
    assert all(2**24 < most_scratch(dtype) < 256e6 for dtype in (torch.float32, torch.bfloat16, torch.int64))


def many_streams_do_not_each_get_an_arena(folder):
    x, pending = torch.ones(2**14).to("npu"), []
    for _ in range(12):
        with torch.npu.stream(torch.npu.Stream()):
            pending.append(summarize(x))
    assert sum(each.batch.data.nbytes for each in pending) < 2**27
    assert {each.norm for each in fetch(pending)} == {2**7}


def a_training_step_gets_few_launches(folder):
    model, run = WORKLOADS["train"]("npu")
    assert added_launches(folder / "operators", model, run)[1] <= 3000
    with counting_triton():
        own, added = added_launches(folder / "triton", model, run)
    assert own < added <= 1300


def triple(tensor):
    """A hand-written kernel."""
    tensor.host.numpy()[:] = tensor.host.numpy() * 3 + 1
    return tensor


@torch.library.custom_op("device_cost::pointer_chaser", mutates_args=())
def pointer_chaser(x: torch.Tensor) -> torch.Tensor:
    triple(pointer_chaser.victim)
    return x.clone()


@torch.no_grad()
def unseen_writes_show_after_any_sign_of_a_kernel(folder):
    def beside_a_result(x):
        y = x.sin()
        triple(torch.empty_like(y))
        return triple(y)

    def by_a_custom_operator(x):
        pointer_chaser.victim = y = x.sin()
        pointer_chaser(x)
        return y

    cases = {
        "zeros": lambda x: triple(torch.zeros_like(x)),
        "clone": lambda x: triple(x.clone()),
        "empty": beside_a_result,
        "custom": by_a_custom_operator,
        "edge": lambda x: nn.Identity()(triple(x.sin())),
    }
    for name, make in cases.items():
        model, x = Fn(lambda _, x, make=make: make(x).exp()), torch.ones(4, 4).to("npu")
        with npu_probe.capture(None, folder / name):
            model(x)
        call = only(npu_probe.load(folder / name), "exp")
        assert call.inputs[0].unseen_write and call.outputs[0].max == pytest.approx(math.exp(call.inputs[0].max)), name


@torch.no_grad()
def inductors_kernels_are_such_a_sign(folder):
    """They work in place on the results of the operators that it has not fused."""
    import torch._inductor.debug
    from torch._inductor.output_code import CompiledFxGraph

    compiled = object.__new__(CompiledFxGraph)
    vars(compiled).update(_compile_context=None, compiled_fn_runner=None)
    compiled.current_callable = lambda inputs: triple(triple(inputs[0].sin()).exp())
    with npu_probe.capture(None, folder):
        compiled([torch.zeros(4, 4).to("npu")]).neg()
    run = npu_probe.load(folder)
    assert [only(run, op).inputs[0].max for op in ("exp", "neg")] == pytest.approx([1, 3 * math.e + 1])


@torch.no_grad()
def an_unseen_write_with_no_sign_is_still_a_finding(folder):
    for name, kernel in (("healthy", lambda y: y), ("faulty", triple)):
        model = nn.Sequential(Fn(lambda _, x, kernel=kernel: kernel(x.sin()).exp()), nn.Tanh())
        with npu_probe.capture(model, folder / name):
            model(-torch.ones(4, 4).to("npu"))
    assert [each.module for each in npu_probe.compare(folder / "faulty", folder / "healthy").culprits] == ["0"]


SCENARIOS = [
    a_value_is_summarised_once_between_the_edges_of_modules,
    scratch_memory_is_bounded,
    many_streams_do_not_each_get_an_arena,
    inductors_kernels_are_such_a_sign,
    a_training_step_gets_few_launches,
    unseen_writes_show_after_any_sign_of_a_kernel,
    an_unseen_write_with_no_sign_is_still_a_finding,
]

if __name__ == "__main__":
    fake_npu.install()
    for scenario in SCENARIOS:
        scenario(Path(scenario.__name__))
