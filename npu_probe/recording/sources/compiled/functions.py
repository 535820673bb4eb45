"""Finds the ledger that a compiled function feeds, and notices a model inside one that another backend compiled."""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from npu_probe.recording.active import Capture, active_capture
from npu_probe.recording.shims import compiler
from npu_probe.recording.sources.compiled.callers import find_callers
from npu_probe.recording.sources.compiled.feeding import FEEDS_ACTIVE_PROBE, ledgers, starters
from npu_probe.recording.sources.compiled.ledger import Ledger


def ledger_of(capture: Capture | None) -> Ledger | None:
    if capture is None:
        return None
    if capture not in ledgers:
        ledgers[capture] = Ledger(capture.recorder, capture.stepper)
    return ledgers[capture]


def active_ledger() -> Ledger | None:
    for start in starters:
        start()
    return ledger_of(active_capture())


def announced(graph: fx.GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Call it while Dynamo compiles `graph`. The result starts the probe, counts steps and says what is unseen."""
    if FEEDS_ACTIVE_PROBE in graph.meta or not _runs_a_model(graph):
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
