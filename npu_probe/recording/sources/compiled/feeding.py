"""Connects compiled graphs with the active probe. `NPU_PROBE` loads it, so it does not import the compiler."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npu_probe.recording.probe import Probe
    from npu_probe.recording.sources.compiled.ledger import Ledger

starters: list[Callable[[], None]] = []  # each may start a probe: no module call does so inside compiled code
ledgers: weakref.WeakKeyDictionary[Probe, Ledger] = weakref.WeakKeyDictionary()


def flush_whole(probe: Probe) -> None:
    """For a probe that no block ends: its dump reads as complete until more is recorded."""
    if (recorder := probe._recorder) is None:
        return
    between_calls = not recorder.is_mid_call()
    if between_calls and probe in ledgers:
        ledgers[probe].close_idle_calls()
    recorder.writer.flush(whole=between_calls)
