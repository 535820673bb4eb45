"""Tells whether the user's thread may wait for the device, given the device graphs that it has launched.

A graph can wait for an event that the same thread records only after `replay()` has returned, as vllm-ascend's
attention does. Whoever waited for that graph in between would wait for ever. Nothing says which graphs do so, so the
first replay that does not end in time shows it.
"""

from npu_probe.summary.streams import Marker

_PATIENCE = 1.0  # seconds


class Replays:
    def __init__(self) -> None:
        self._running: dict[tuple[object, int], Marker] = {}  # the latest on each stream
        self._wait_for_host = False

    def note_launch(self, marker: Marker) -> None:
        self._running[marker.device, marker.stream.stream_id] = marker

    def forget(self) -> None:
        """Before a graph capture, during which no event may be asked."""
        self._running.clear()

    def have_ended(self, are_released: bool = False) -> bool:
        """It waits a little, unless it knows that to be in vain. `are_released`: the host has likely done its part."""
        for key, marker in list(self._running.items()):
            if not marker.is_reached(_PATIENCE if are_released or not self._wait_for_host else 0.0):
                self._wait_for_host = True
                return False
            self._running.pop(key, None)
        return True
