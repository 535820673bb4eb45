"""The first promise: a capture does not change the run."""

import functools
import sys
import threading

import pytest
import torch
from torch import nn
from torch.optim import optimizer
from torch.utils.flop_counter import FlopCounterMode

import npu_probe
from tests.cases.workloads import SLOW, WORKLOADS, first_difference, mlp, train

# Under any dispatch mode, torch computes these by another formula. docs/reference/recording.md lists them.
OTHER_FORMULA = {"prod", "svdvals_no_grad", "eigvalsh_no_grad"} | ({"cumprod"} if torch.__version__ < "2.13" else set())
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in WORKLOADS]


@functools.cache
def unobserved(name):
    return WORKLOADS[name]()[1]()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_workload_keeps_its_bits(name, tmp_path):
    want = unobserved(name)
    for level, task in [("L0", "statistics"), ("L1", "statistics"), ("mix", "tensor")]:
        model, run = WORKLOADS[name]()
        with npu_probe.capture(model, tmp_path / level, level=level, task=task):
            got = run()
        dump = npu_probe.load(tmp_path / level)
        assert dump.complete, dump.warnings
        if name in OTHER_FORMULA and level != "L0":
            assert any("intrusive" in record.flags for record in dump.records())
            assert any("another formula" in warning for warning in dump.warnings)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        else:
            assert first_difference(want, got) is None, level


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in SLOW | {"meta", "fake", "state_dict_save"}])
def test_two_equal_runs_are_identical(name, record):
    runs = [record(*WORKLOADS[name]()) for _ in range(2)]
    result = npu_probe.compare(*runs)
    assert (result.verdict, result.gaps) == ("identical", [])


def installed():
    hooks = {name: dict(value) for name, value in vars(nn.modules.module).items() if name.startswith("_global_f")}
    return (
        hooks,
        nn.Module.__call__,
        torch.inference_mode.__exit__,
        list(sys.meta_path),
        torch.autograd._engine_run_backward,
        optimizer.Optimizer.__init__,
        dict(optimizer._global_optimizer_pre_hooks),
        dict(optimizer._global_optimizer_post_hooks),
        torch._C._len_torch_dispatch_stack(),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        set(threading.enumerate()),
    )


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_nothing_is_left_after_an_exception(level, tmp_path):
    model, before = mlp(), installed()
    failure = pytest.raises(RuntimeError, match="shapes cannot be multiplied")
    with failure, npu_probe.capture(model, tmp_path, level=level, step_on="auto"):
        train(model)
        assert installed() != before
        model(torch.ones(3))
    assert installed() == before
    dump = npu_probe.load(tmp_path)
    assert dump.complete
    assert "raised" in list(dump.records())[-1].flags


def test_graph_that_outlives_the_capture_has_no_hooks(tmp_path):
    model = mlp()
    with npu_probe.capture(model, tmp_path):
        y = model(torch.ones(2, 16))
    probe_of_hooks = y.grad_fn.register_prehook(lambda grads: None)
    assert len(probe_of_hooks.hooks_dict_ref()) == 1


def test_users_own_mode_may_span_steps(tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    model = nn.Linear(4, 4)
    with npu_probe.capture(model, tmp_path, steps=[1]) as probe, FlopCounterMode(display=False) as counter:
        for _ in range(3):
            model(torch.ones(1, 4))
            probe.step()
    assert counter.get_total_flops() == 3 * 32
    assert torch._C._len_torch_dispatch_stack() == 0
    assert {record.step for record in npu_probe.load(tmp_path).records()} == {1}


@pytest.mark.parametrize(("level", "times"), [("L0", 1), ("mix", 2 if torch.__version__ >= "2.13" else 1)])
def test_only_the_profiler_counts_flops_twice_as_documented(level, times, tmp_path):
    model, x = torch.nn.Linear(8, 8, bias=False), torch.ones(4, 8)
    with npu_probe.capture(model, tmp_path, level=level):
        with torch.profiler.profile(with_flops=True) as profiler:
            model(x)
        with FlopCounterMode(display=False) as counter:
            model(x)
    assert counter.get_total_flops() == 2 * 4 * 8 * 8
    assert sum(event.flops for event in profiler.events()) == times * counter.get_total_flops()


@pytest.mark.slow
def test_our_backend_runs_on_any_torch_and_passes_no_wrong_weight(tmp_path):
    """tests/compiled needs torch 2.13. An older one records less, and must not crash."""
    x = torch.ones(4, 16)
    for name, shift in (("target", 1), ("reference", 0)):
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = mlp().eval()
        next(model.parameters()).data += shift
        options = {"inner": "aot_eager", "dump_path": tmp_path / name}
        assert torch.equal(torch.compile(model, backend="npu_probe", options=options)(x), model(x))
        npu_probe.Probe.open_probes[0].close()
    torch._dynamo.reset()
    assert npu_probe.compare(tmp_path / "target", tmp_path / "reference").verdict == "diverged"
