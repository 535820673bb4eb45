"""Dumps of the monitor and of targeted probes, as format 1 has them. They must open in every release."""

import npu_probe
from tests.support import ROOT, only


def test_a_monitored_run():
    run = npu_probe.load(ROOT / "tests/data/format1_monitored")
    assert only(run, name="weight:grad", step=0).outputs[0].norm == 5
    assert sum(only(run, name="weight:update", step=0).returned["histogram"]) == 2
    assert ([(each.kind, each.step) for each in run.alerts], run.complete) == ([("nonfinite", 1)], True)


def test_a_watch_and_a_kernel():
    run = npu_probe.load(ROOT / "tests/data/format1_targeted")
    watch, stage, kernel = run.records()
    assert (watch.change, watch.outputs[0].tensor().tolist()) == ("declared write", [6, 8])
    assert (stage.parent, stage.outputs[0].norm, kernel.arguments["tensors"][1]["role"]) == (kernel, 10, "output")
    assert (len(run.watched), run.complete) == (1, True)
