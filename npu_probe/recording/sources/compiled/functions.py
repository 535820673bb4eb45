"""Notices a model that runs inside a function which another backend has compiled. No module call shows it."""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from npu_probe.recording.compiled.backend import FEEDS_ACTIVE_PROBE, active_ledger
from npu_probe.recording.probe import Probe
from npu_probe.recording.shims import compiler
from npu_probe.recording.sources.compiled.callers import find_callers


def announced(graph: fx.GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Call it while Dynamo compiles `graph`. The result starts the probe, counts steps and says what is unseen."""
    recorder = Probe.active and Probe.active._recorder
    if FEEDS_ACTIVE_PROBE in graph.meta or (recorder and recorder.thread().inside_root) or not _runs_a_model(graph):
        return compiled
    code, _ = compiler.frame_being_compiled()

    def run(*arguments: Any) -> Any:
        if (ledger := active_ledger()) is not None:
            with ledger.recorder.guarded("counting a call of a compiled function"):
                ledger.enter_unseen(find_callers(code), code.co_name)
        return compiled(*arguments)

    return run


def _runs_a_model(graph: fx.GraphModule) -> bool:
    """A compiled loss has no parameters, and a compiled optimizer no modules."""
    metas = [node.meta for node in graph.graph.nodes]
    has_parameters = any(isinstance(meta.get("example_value"), nn.Parameter) for meta in metas)
    return has_parameters and any(meta.get("nn_module_stack") for meta in metas)
