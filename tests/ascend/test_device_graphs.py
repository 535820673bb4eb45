"""Graph replays and kernel dumps: on the stand-in under the real NPUGraph class, and on a real device if any."""

import importlib.util
import json

import pytest
import torch

import npu_probe
from tests.ascend import graph_scenarios, on_device, placeholder_cann
from tests.ascend.real_torchair import wheel
from tests.support import find, only, run_script

DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else None


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    script = f"import runpy; runpy.run_module({graph_scenarios.__name__!r}, run_name='__main__')"
    return json.loads(run_script(tmp_path_factory.mktemp("graphs"), script, wheel()).stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", [check.__name__ for check in (*on_device.CHECKS, *graph_scenarios.SCENARIOS)])
@pytest.mark.xdist_group("graphs")
def test_on_the_stand_in(outcomes, name):
    if outcomes[name]:
        pytest.fail(outcomes[name], pytrace=False)


@pytest.mark.slow
def test_an_unedited_script_whose_first_module_call_is_inside_a_capture(tmp_path):
    script = """
    import sys, npu_probe, torch
    from tests.ascend import on_device, replaying_graph

    replaying_graph.install(sys.argv[1])
    model, inputs = on_device.make("npu")
    static = inputs[0].clone()
    graph, output = on_device.graph_of("npu", lambda: model(static), auto_dispatch_capture=True)
    for x in inputs:
        static.copy_(x)
        graph.replay()
        print(output.detach().cpu().double().mean().item())
    """
    means = [float(line) for line in run_script(tmp_path, script, wheel(), NPU_PROBE="run").stdout.split()]
    run = npu_probe.load(tmp_path / "run")
    assert run.complete and not run.warnings and run.steps == [0, 1, 2]
    assert [record.outputs[0].mean for record in find(run, "Net")] == pytest.approx(means)
    assert len(set(means)) == 3 and len(find(run, "addmm")) == 6


@pytest.mark.slow
def test_the_real_torch_npu_has_what_we_call(tmp_path):
    script = """
    import inspect, pytest, torch, torch_npu, npu_probe
    from npu_probe.ascend import graph_runtime, hccl

    npu, graphs = torch_npu.npu, torch_npu.npu.graphs
    for function in (npu.synchronize, npu.init_dump, npu.finalize_dump, npu.is_initialized, npu.current_device):
        inspect.signature(function).bind()
    inspect.signature(npu.set_dump).bind("file")
    with pytest.raises(npu_probe.ProbeError, match="finds none"):
        npu_probe.capture("l2", level="L2")
    with npu_probe.capture("run"):
        torch.ones(1)
        backend = torch_npu._C._distributed_c10d.ProcessGroupHCCL
        assert all(inspect.isfunction(getattr(backend, name)) for name in hccl.METHODS)
        for name in graph_runtime.TASK_GROUP + graph_runtime.TASK_UPDATE:
            assert hasattr(getattr(graphs, name), "__wrapped__")
        assert all(hasattr(getattr(npu.NPUGraph, n), "__wrapped__") for n in ("capture_begin", "capture_end", "replay"))
    assert not any(inspect.isfunction(getattr(backend, name)) for name in hccl.METHODS)
    for name in ("reduce_scatter_tensor_uneven", "all_gather_into_tensor_uneven", "alltoallvc"):
        keywords = inspect.signature(hccl.METHODS[name]).parameters
        assert all(f"{keyword}: " in getattr(backend, name).__doc__ for keyword in keywords)
    assert graph_runtime.opens_task_groups(object.__new__(graphs._GraphDispatchMode))
    """
    run_script(tmp_path, script, **placeholder_cann.build(tmp_path))
    assert not (tmp_path / "l2").exists()


@pytest.mark.skipif(importlib.util.find_spec("torch_npu") is not None, reason="torch_npu is installed")
def test_l2_without_torch_npu_fails_before_any_folder_is_made(tmp_path):
    with pytest.raises(npu_probe.ProbeError, match="torch_npu, which is not installed"):
        npu_probe.capture(tmp_path / "run", level="L2")
    assert not (tmp_path / "run").exists()


@pytest.mark.accelerator
@pytest.mark.skipif(DEVICE not in ("npu", "cuda"), reason="needs an NPU or a CUDA device")
@pytest.mark.parametrize("check", on_device.CHECKS)
def test_on_a_real_device(check, tmp_path):
    check(DEVICE, tmp_path)


@pytest.mark.accelerator
@pytest.mark.skipif(DEVICE != "npu", reason="needs an NPU")
def test_l2_on_a_real_npu(tmp_path):
    model, (x, *_) = on_device.make("npu")
    with npu_probe.capture(model, tmp_path, level="L2", include=["down"]):
        result = model(x)
    assert torch.equal(result, model(x))
    assert only(npu_probe.load(tmp_path), "addmm").module == "down"
    assert any(path.is_file() for path in (tmp_path / "rank0" / "kernels").rglob("*"))
