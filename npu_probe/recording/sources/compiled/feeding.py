"""Connects compiled graphs with the active probe. `NPU_PROBE` loads it, so it does not import the compiler."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npu_probe.recording.active import Capture
    from npu_probe.recording.sources.compiled.ledger import Ledger

FEEDS_ACTIVE_PROBE = "npu_probe"  # a key of a graph's `meta`

starters: list[Callable[[], None]] = []  # each may start a probe: no module call does so inside compiled code
ledgers: weakref.WeakKeyDictionary[Capture, Ledger] = weakref.WeakKeyDictionary()


def flush_whole(capture: Capture | None) -> None:
    """For a probe that no block ends: its dump reads as complete until more is recorded."""
    if capture is None:
        return
    between_calls = not capture.recorder.is_mid_call()
    if between_calls and capture in ledgers:
        ledgers[capture].close_idle_calls()
    capture.recorder.writer.flush(whole=between_calls)
