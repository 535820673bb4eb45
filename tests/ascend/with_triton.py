"""Recording on the stand-in where Triton is installed, with the kernel in Triton's interpreter. Run as a module."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from triton.runtime import jit

import npu_probe
from npu_probe.errors import ProbeWarning
from npu_probe.storage.records import Value
from npu_probe.summary import fused, paths
from tests import fake_npu
from tests.ascend import replaying_graph
from tests.ascend.on_device import graph_of
from tests.cases.workloads import Fn
from tests.recording.device_cost import triple
from tests.summary import interpreter
from tests.support import only

log = fake_npu.log
_enqueue = fused.enqueue


def launch(programs, *arguments):
    """The native layer: it runs the kernel on the stand-in's memory, now or at each replay."""
    on_host = [getattr(each, "host", each) for each in arguments]
    log.launches.append("the Triton kernel")
    if log.capturing:
        log.intercept.__self__.tasks.append((_enqueue, (programs, *on_host), {}, None, []))
    else:
        _enqueue(programs, *on_host)


def run(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 1100), nn.ReLU()).to(device), torch.randn(1, 8, 4).to(device)


def a_kernel_that_fails_its_trial_is_not_used(folder):
    model, x = run("npu:1")
    with pytest.MonkeyPatch.context() as patch, pytest.warns(ProbeWarning, match="the Triton kernel gives"):
        patch.setattr(fused, "enqueue", lambda programs, tensor, out, *rest: out.zero_())
        with npu_probe.capture(model, folder / "failed"):
            model(x)
    assert npu_probe.compare(folder / "failed", folder / "cpu").verdict == "identical"


def eager_calls_and_replays_equal_the_cpu(folder):
    model, x = run("npu")
    assert paths.why_no_triton(x.device) is None
    log.clear()
    with npu_probe.capture(model, folder / "eager", level="L0", task="tokens"):
        model(x)
    assert "the Triton kernel" in log.launches and "aten.amin.default" not in log.launches
    with npu_probe.capture(model, folder / "graph", level="L0", task="tokens"):
        graph_of("npu", lambda: model(x))[0].replay()
    for name in ("eager", "graph"):
        ours, theirs = (only(npu_probe.load(folder / each), "ReLU").outputs[0] for each in (name, "cpu"))
        assert (ours.fingerprint, ours.norm) == (theirs.fingerprint, pytest.approx(theirs.norm))
        torch.testing.assert_close(rows_of(ours), rows_of(theirs), rtol=1e-5, atol=1e-4)


def rows_of(value):
    return Value("", value.content.rows, "activation", False).tensor()


def a_write_by_another_triton_kernel_shows(folder):
    def forward(_, x):
        jit.JITFunction.run(jit.JITFunction(triple), y := x.sin())
        return y.exp()

    model, x = Fn(forward), torch.ones(4).to("npu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit.JITFunction, "run", lambda kernel, *arguments: kernel.fn(*arguments))
        with npu_probe.capture(model, folder / "written"):
            model(x)
    assert only(npu_probe.load(folder / "written"), "exp").inputs[0].unseen_write


@torch.no_grad()
def main(wheel, folder):
    replaying_graph.install(wheel)
    interpreter._interpreter()
    fused.enqueue = launch
    model, x = run("cpu")
    with npu_probe.capture(model, folder / "cpu", task="tokens"):
        model(x)
    a_kernel_that_fails_its_trial_is_not_used(folder)
    eager_calls_and_replays_equal_the_cpu(folder)
    a_write_by_another_triton_kernel_shows(folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
