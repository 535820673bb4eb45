"""Results in flight on a device. The stand-in has no backend, so a Work that acts like NCCL's is handed in."""

import pytest

from tests.support import run_script


@pytest.mark.slow
def test_a_result_is_read_at_its_first_use_and_nothing_blocks(tmp_path):
    pytest.importorskip("tests.fake_npu")
    source = """
    import threading, torch, npu_probe
    from npu_probe.recording.shims import internals
    from tests import fake_npu
    from tests.support import only

    class Work:
        def is_completed(self):
            return False

    log = fake_npu.install()
    x, total, identity = torch.ones(4).to("npu"), torch.full((4,), 3.0).to("npu"), torch.nn.Identity()
    log.clear()
    with npu_probe.capture(identity, "run") as probe:
        arrivals = probe._recorder.values.arrivals
        arrivals.listen(arrivals.launch([x], Work(), functional=False))
        identity(x)
        with internals.unobserved():
            x.copy_(total)
        x.mul_(2)
        assert not arrivals.flights
        assert not log.blocking_on(threading.current_thread())
    run = npu_probe.load("run")
    assert run.warnings == []
    assert only(run, kind="module").outputs[0].mean == only(run, "mul_").inputs[0].mean == 3
    """
    run_script(tmp_path, source)
