"""Decides where steps begin: `step_on`."""

import contextlib
import gc
from collections.abc import Callable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals, patches

MOST_OVERLAPPING_CALLS = 100  # in one step: a busy server is never between calls


class Stepper:
    """An automatic step ends at the next root call, so several optimizers and what follows them stay in one."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._rule = recorder.config.step_on
        self._updated = False
        self._roots_called: set[str] = set()
        self._at_root_calls: list[Callable[[], None]] = []
        self._lock = recorder.lock
        if self._rule == "auto":
            # `type`, because `isinstance` would wake lazy proxies.
            self._rule = "optimizer" if any(issubclass(type(o), Optimizer) for o in gc.get_objects()) else "forward"
        recorder.count_steps_as_tokens(self._rule == "forward")

    def install(self) -> Callable[[], None]:
        undo = contextlib.ExitStack()
        undo.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_update).remove)
        if self._recorder.config.step_on == "auto":
            undo.callback(patches.observe_new_optimizers(self._note_optimizer))
        return undo.close

    def _note_optimizer(self) -> None:
        self._updated |= self._rule == "forward" and bool(self._roots_called)  # that step is over
        self._rule = "optimizer"
        self._recorder.count_steps_as_tokens(False)

    def at_root_calls(self, callback: Callable[[], None]) -> None:
        self._at_root_calls.append(callback)

    def advance(self, step: int | None = None) -> None:
        with self._lock:
            self._updated = False
            self._roots_called.clear()
            self._recorder.thread().updating = False  # an update that raised has no end of its own
            self._recorder.open_step(self._recorder.step + 1 if step is None else step)

    def enter_root(self, path: str) -> bool:
        """`before_root_call` for an eager call, after which the thread counts as inside it."""
        thread = self._recorder.thread()
        with self._lock:
            is_first = self.before_root_call(path)
            thread.inside_root, thread.root = True, self._recorder.root
            return is_first

    def before_root_call(self, path: str) -> bool:
        """Begins a step if one is due, and counts the call. Returns whether it is the step's first of this root."""
        recorder = self._recorder
        if (tape := recorder.tape) is not None:  # it counts at each replay, and not now
            is_first = path not in tape.roots
            if tape.is_captured():
                recorder.thread().called_model = True
                recorder.count_captured_root_call(tape, path)
            return is_first
        with self._lock:
            if self._updated or self._is_called_again(path):
                self.advance()
            if recorder.warms_up:
                recorder.end_warm_up()
            for callback in self._at_root_calls:
                callback()
            thread = recorder.thread()
            thread.called_model = True
            thread.enter_step(recorder.step)
            if recorder.threads.mode is not None and not thread.keeps_mode:
                recorder.note(
                    "On threads other than the capture's, operators outside the model's calls have no records."
                )
            is_first = path not in self._roots_called
            self._roots_called.add(path)
            recorder.count_root_calls()
            return is_first

    def note_running_root(self, path: str) -> None:
        """A root was found only when its call had begun, which makes that call this step's."""
        if not self._recorder.skips():
            self._roots_called.add(path)

    def _is_called_again(self, path: str) -> bool:
        """The rule `forward`. A loss module stays with its model, and calls that overlap in time stay together."""
        if self._rule != "forward" or path not in self._roots_called:
            return False
        return (
            self._recorder.root or 0
        ) + 1 >= MOST_OVERLAPPING_CALLS or not self._recorder.threads.others_are_mid_call()

    def before_replay(self, paths: list[str]) -> int:
        """Counts the root calls in a device graph, which all stay in one step. Returns the index of the first."""
        if self._recorder.skips():
            return 0  # `wants` turns its records down
        with self._lock:
            self.before_root_call(paths[0])
            self._roots_called.update(paths)
            first = self._recorder.root or 0
            self._recorder.count_root_calls(len(paths) - 1)
            return first

    def note_update(self) -> None:
        if self._recorder.tape is not None:
            self._recorder.tape.updates = True
        elif not self._recorder.skips():
            self._updated |= self._rule == "optimizer"

    @internals.hide_from_dynamo(callees_too=True)
    def _before_update(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            thread = self._recorder.thread()
            thread.updating, thread.called_model = True, False

    @internals.hide_from_dynamo(callees_too=True)
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or internals.is_inner_update(optimizer):
            return
        self._recorder.thread().updating = False
        self.note_update()
