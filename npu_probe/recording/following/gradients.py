"""Follows the gradients at the edges of modules.

It replaces them in the hooks that record them. So the follower's autograd graph stays the leader's, and each gradient
that it takes stands for the same sum as the one that it gives up.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from npu_probe.recording.following import swaps
from npu_probe.recording.following.follower import Follower
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.sources.gradients import BackwardCall, Gradients, Grads
from npu_probe.storage.geometry import is_row_major
from npu_probe.storage.records import Record, Value


@dataclass
class _Passes:
    """The leader's backward records of one call, and how far the follower has come."""

    records: Sequence[Record]
    seen: list[int] = field(default_factory=list)  # the ids of the follower's own, one for each pass
    returned: set[str] = field(default_factory=set)  # the inputs that have got the leader's gradient in this pass

    def current(self, call: BackwardCall) -> Record | None:
        if call.id not in self.seen:
            self.seen.append(call.id)
            self.returned.clear()
        return self.records[len(self.seen) - 1] if len(self.seen) <= len(self.records) else None


class FollowedGradients(Gradients):
    """Records the follower's own gradients, and passes on the leader's."""

    def __init__(self, recorder: Recorder, follower: Follower) -> None:
        super().__init__(recorder)
        self._follower = follower
        self._passes: weakref.WeakKeyDictionary[BackwardCall, _Passes] = weakref.WeakKeyDictionary()
        self._thread = threading.local()

    def expect(self, records: Sequence[Record]) -> None:
        """The leader's backward records of the call that is just returning on this thread."""
        self._thread.records = records

    def _listen_before(self, call: BackwardCall, path: str, tensor: torch.Tensor, window: Any) -> None:
        if records := getattr(self._thread, "records", None):
            self._passes.setdefault(call, _Passes(records))
        super()._listen_before(call, path, tensor, window)

    @internals.hide_from_dynamo(callees_too=True)
    def _on_hook(self, action: Any, call: BackwardCall, which: Any, grads: Grads, *rest: Grads) -> Any:
        is_received = action == self._receive
        own = self._own(grads) if is_received else grads
        super()._on_hook(action, call, which, own, *rest)
        passes = self._passes.get(call)
        if passes is None or not self._recorder.live or call.id < 0:
            return None
        with self._recorder.guarded(f"following the gradients of module {call.frame.path!r}"):
            if (record := passes.current(call)) is None:
                return None
            if is_received:
                return self._take_received(record, which, grads, own)
            return self._take_returned(record, call, passes, which, grads)
        return None

    def _own(self, grads: Grads) -> Grads:
        """A parent that returns its child's result listens on the same node, and must record what the child did."""
        taken, own = getattr(self._thread, "last", ((), ()))
        is_same = taken and getattr(self._thread, "node", None) == internals.node_number(internals.current_node())
        return own if is_same and all(a is b for a, b in zip(taken, grads, strict=False)) else grads

    def _take_received(self, record: Record, which: tuple[str, int, Any], grads: Grads, own: Grads) -> Grads | None:
        path, index, window = which
        grad, value = grads[index], _at(record.inputs, path)
        if grad is None or value is None or grad is not own[index]:
            return None
        # The node of a view's base stands in if the caller changes the view in place.
        is_whole = window is not None and window[0].numel() == grad.numel() and is_row_major(*window[:2])
        with internals.unobserved():
            shaped = grad.reshape(window[0]) if is_whole else grad
            taken = None if window is not None and not is_whole else self._load(value, shaped)
            taken = None if taken is None else taken.reshape(grad.shape)
        if taken is None:
            return None
        changed = (*grads[:index], swaps.swapped(grad, taken), *grads[index + 1 :])
        self._thread.last, self._thread.node = (changed, own), internals.node_number(internals.current_node())
        return changed

    def _take_returned(
        self, record: Record, call: BackwardCall, passes: _Passes, feeds: list[tuple[int, str]], grads: Grads
    ) -> Grads:
        """Of the parts of an input's gradient, the first to come becomes the leader's sum, and the others zeros."""
        changed = list(grads)
        for index, path in feeds:
            grad = grads[index]
            value = None if grad is None else swaps.fitted(_at(record.outputs, path), grad)
            if grad is not None and path not in call.parameter_paths and value is not None and swaps.fits(value, grad):
                with internals.unobserved():
                    taken = torch.zeros_like(grad) if path in passes.returned else self._load(value, grad)
                changed[index] = swaps.swapped(grad, taken)
                passes.returned.add(path)
        return tuple(changed)

    def _load(self, value: Value, own: torch.Tensor) -> torch.Tensor | None:
        theirs = swaps.fitted(value, own)
        return swaps.load_like(theirs, own, self._follower.gradient_factor(theirs or value, own))


def _at(values: list[Value], path: str) -> Value | None:
    return next((value for value in values if value.path == path), None)
