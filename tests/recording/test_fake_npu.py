"""Recording on a device. The stand-in changes its process for good, so each test has its own."""

import pytest

from tests import fake_npu  # noqa: F401 (it skips these tests where torch cannot host it)
from tests.support import run_script

PRELUDE = """
import threading, torch, npu_probe
from torch import nn
from torch.utils.checkpoint import checkpoint
from tests import fake_npu
from tests.cases.workloads import Fn
from tests.support import find, only

log = fake_npu.install()

def record(device, folder, forward=lambda s, x: s.net(x), **options):
    torch.manual_seed(0)
    model = Fn(forward, net=nn.Sequential(nn.Linear(128, 128), Fn(lambda _, x: x.sin()), nn.Linear(128, 4))).to(device)
    x = torch.randn(128, 128).to(device).requires_grad_()
    log.clear()
    with npu_probe.capture(model, folder, **options):
        model(x).sum().backward()
    return npu_probe.load(folder)
"""


@pytest.mark.slow
def test_backward_on_the_device_thread_is_attributed_and_nothing_blocks(tmp_path):
    checks = """
device = record("npu", "npu", task="tensor")
assert log.blocking and {ident for _, ident in log.blocking} != {threading.get_ident()}
assert not log.blocking_on(threading.current_thread())
assert device.complete and not device.warnings, device.warnings
sine, cosine = only(device, "sin"), only(device, "cos")
assert cosine.thread != sine.thread
assert (cosine.phase, cosine.module, cosine.source) == ("backward", "net.1", sine.source)
assert {call.module for call in find(device, "aten.mm")} == {"net.0", "net.2"}
assert sine.inputs[0].producer == "net.0:aten.addmm.default:forward" and sine.inputs[0].device == "npu:0"
assert not any(value.unseen_write for call in device.records() for value in call.inputs)

host = record("cpu", "cpu", task="tensor")
for mine, theirs in zip(find(device, kind="module"), find(host, kind="module"), strict=True):
    assert [value.fingerprint for value in mine.outputs] == [value.fingerprint for value in theirs.outputs]
    assert torch.equal(mine.outputs[0].tensor(), theirs.outputs[0].tensor())
assert npu_probe.compare(device, host).verdict == "identical"

for reentrant in (True, False):
    dump = record("npu", f"checkpoint{reentrant}", lambda s, x: checkpoint(s.net, x, use_reentrant=reentrant))
    assert [call.recomputed for call in find(dump, "sin")] == [False, True]
    assert only(dump, "cos").module == "net.1"

try:
    record("npu", "nan", lambda s, x: s.net(x).log(), on_nonfinite="raise")
except npu_probe.ProbeError as error:
    print(error)
"""
    assert "aten.log.default" in run_script(tmp_path, PRELUDE + checks).stdout


@pytest.mark.slow
def test_launches_and_scratch_memory_are_few_and_unseen_writes_still_show(tmp_path):
    run_script(tmp_path, "import runpy; runpy.run_module('tests.recording.device_cost', run_name='__main__')")
