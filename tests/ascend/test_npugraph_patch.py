import json
import sys

import pytest
import torch

import npu_probe
from tests.support import run_script
from tests.trace.traces import tasks_in, trace
from tests.vendor import unpacked

# The vendor's aligner leaves the first of the two waits as it is.
TRACE = json.dumps(trace(["a", "b", "EVENT_RECORD_1"], ["EVENT_WAIT_1"], ["EVENT_WAIT_1"]))

PRELUDE = """
    import json, os, sys, warnings
    from pathlib import Path
    import torch
    from tests.ascend.real_npugraph import NativeGraph, make_importable

    class Native(NativeGraph):
        trace = sys.argv[2]

        def debug_dump(self, debug_path):
            super().debug_dump(debug_path)
            return "result"

    def captured():
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            pass
        return graph

    make_importable(sys.argv[1], Native)
"""

LIFE_OF_THE_PATCH = """
    import npu_probe

    def aligner(name):
        output = Path(f"{name}.aligned.json")
        return output.exists() and ("ours" if json.loads(output.read_text())[3]["dur"] == 23.9 else "vendor")

    def dump(name):
        assert graph.debug_dump(debug_path=f"{name}.json") == "result"
        assert Path(f"{name}.json").read_text() == graph.trace
        return aligner(name)

    unpatched = json.loads(sys.argv[3])
    calls = []
    with npu_probe.capture("run"):
        torch.nn.ReLU()(torch.ones(1))
        assert "torch_npu" not in sys.modules
        import torch_npu
        graph = captured()
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        assert dump("imported_later") == "ours"
        sys.setprofile(None)
        assert calls.count("align_file") == 1 and "_align_trace" not in calls
        undo = npu_probe.ascend.patch_npugraph()
    assert dump("still_held") == "ours"

    Path("stale.json").write_text(graph.trace)
    assert torch.npu.NPUGraph().debug_dump("stale.json") == "result" and not aligner("stale")
    assert torch.npu.NPUGraph().debug_dump("absent.json") == "result" and not aligner("absent")
    try:
        graph.debug_dump("no/folder.json")
        raise AssertionError("the vendor's error was lost")
    except FileNotFoundError:
        pass

    graph.trace = "[{"
    with warnings.catch_warnings(record=True) as caught:
        assert not dump("broken")
    assert ["raw dump is intact" in str(warning.message) for warning in caught] == [True]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not dump("broken_again")
    del graph.trace

    undo()
    undo()
    assert not hasattr(torch.npu.NPUGraph.debug_dump, "__wrapped__")
    assert dump("undone") == unpatched

    undo = npu_probe.ascend.patch_npugraph()
    ours = torch.npu.NPUGraph.debug_dump
    theirs = torch.npu.NPUGraph.debug_dump = lambda self, debug_path: ours(self, debug_path)
    undo()
    assert torch.npu.NPUGraph.debug_dump is theirs and dump("patched_over") == unpatched

    del torch.npu.NPUGraph.debug_dump, Native.debug_dump, NativeGraph.debug_dump
    try:
        npu_probe.ascend.patch_npugraph()
        raise AssertionError("nothing was said")
    except npu_probe.ProbeError as error:
        assert "no NPUGraph.debug_dump" in str(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("version", "unpatched"), [("2.13.0", "vendor"), ("2.9.0", False)])
def test_life_of_the_patch(tmp_path, version, unpatched):
    run_script(tmp_path, PRELUDE + LIFE_OF_THE_PATCH, unpacked(f"torch_npu=={version}"), TRACE, json.dumps(unpatched))
    assert tasks_in(tmp_path / "imported_later.aligned.json")[3]["dur"] == 23.9


@pytest.mark.slow
def test_an_unedited_script_that_calls_no_module(tmp_path):
    source = f"{PRELUDE}\n    import torch_npu\n    captured().debug_dump('graph.json')"
    run_script(tmp_path, source, unpacked("torch_npu==2.13.0"), TRACE, NPU_PROBE="run")
    assert tasks_in(tmp_path / "graph.aligned.json")[3]["dur"] == 23.9


def test_without_torch_npu(record):
    finders = list(sys.meta_path)
    record(None, lambda: torch.nn.ReLU()(torch.ones(1)))
    assert [f for f in sys.meta_path if f not in finders and "npu_probe" in type(f).__module__] == []
    with pytest.raises(npu_probe.ProbeError, match="needs torch_npu"):
        npu_probe.ascend.patch_npugraph()
