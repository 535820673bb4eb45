"""The state that all sources of one capture share, and the one way their records reach the writer."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from npu_probe.config import Config
from npu_probe.errors import NonFiniteError, warn
from npu_probe.recording.call_sites import CallSites, Source
from npu_probe.recording.context import Call, Frame, Origin, ThreadState
from npu_probe.recording.naming import Names
from npu_probe.recording.nonfinite import NonFiniteGuard
from npu_probe.recording.passes import BackwardPasses
from npu_probe.recording.selection import Selection, SkippedFunctions
from npu_probe.recording.shims import internals
from npu_probe.recording.tape import Tape
from npu_probe.recording.threads import Threads
from npu_probe.recording.values.measuring import Meter
from npu_probe.recording.values.tracking import Values
from npu_probe.short_path import accelerated, with_shared_slots
from npu_probe.storage.format import StepEnd, StepStart
from npu_probe.storage.writer import Unfinished, Writer
from npu_probe.summary import failures

_MOST_NOTES = 200


@with_shared_slots
class Recorder:
    """Knows the step and whether records are wanted, and queues them. Sources read its attributes, and assign none."""

    __slots__ = (
        "_before_step_ends", "_carried_over", "_displaced", "_first_value", "_guard", "_has_switch", "_has_warned",
        "_notes", "_phases", "_step_open", "_steps_are_tokens", "_tokens", "call_counts", "call_sites", "closed",
        "config", "enabled", "interruptions", "live", "lock", "names", "next_id", "passes", "paused", "recorded_any",
        "root", "sees_operators", "selection", "skipped", "step", "tape", "thread", "threads", "values",
        "warms_up", "writer",
    )  # fmt: skip

    def __init__(
        self, config: Config, writer: Writer, models: Iterable[nn.Module] | None, all_threads: bool = False
    ) -> None:
        """With `all_threads`, operators outside the model's calls are recorded on every thread."""
        self.config = config
        self.writer = writer
        self.sees_operators = config.level in ("mix", "L1", "L2")  # otherwise only watches and stages need the mode
        self.names = Names(models)
        self.selection = Selection(config)
        self.skipped = SkippedFunctions(config.skip_inside) if config.skip_inside else None
        self.call_sites = CallSites()
        self.values = Values(
            Meter(config, writer, self.note),
            sees_writes=config.level != "L0",
            has_short_path=config.task != "structure",
        )
        self.next_id = itertools.count().__next__
        self.threads = Threads(all_threads)
        self.thread = self.threads.current
        self.passes = BackwardPasses(self.threads, self.next_id)
        self.lock = threading.RLock()  # held to queue a record, to count a call, and to change the step
        self.tape: Tape | None = None  # takes the records while a device graph is being captured

        self.step = 0
        self.root: int | None = None  # the index of this step's latest root call
        self.call_counts: Counter[tuple[str, bool]] = Counter()
        self._step_open = False
        self._first_value = 0  # the values with lower ids were made in earlier steps
        self._carried_over: set[int] = set()  # those of them whose lines this step repeats
        self._phases = frozenset(config.phases)
        self.select_tokens(config.token_range)
        self._steps_are_tokens = False
        self._before_step_ends: list[Callable[[], None]] = []

        self.live = False  # records are wanted now
        self.closed = False
        self.paused = False
        self.warms_up = self.skipped is not None  # until the first root call that counts
        self.enabled = config.enabled
        self._has_switch = False  # otherwise `enabled` stays as it is
        self.interruptions = 0  # how often recording has stopped while the run went on
        self._displaced = False  # another capture has taken over

        self.recorded_any = False
        self._notes: set[str] = set()
        self._has_warned = False
        self._guard = None if config.on_nonfinite == "record" else NonFiniteGuard(config.on_nonfinite, writer)

    def before_step_ends(self, callback: Callable[[], None]) -> None:
        """The callback can still add records to the step."""
        self._before_step_ends.append(callback)

    def count_steps_as_tokens(self, as_tokens: bool) -> None:
        """Where each root call is a step, `token_range` selects steps, and not the root calls inside one."""
        self._steps_are_tokens = as_tokens

    def select_tokens(self, tokens: tuple[int, int] | None) -> None:
        """Replace the configuration's `token_range`."""
        # The short path asks `wants` only where there is a range, so `skip_inside` needs one too.
        self._tokens = tokens or (None if self.skipped is None else (0, sys.maxsize))

    def count_root_calls(self, count: int = 1) -> None:
        self.root = (-1 if self.root is None else self.root) + count

    def count_captured_root_call(self, tape: Tape, path: str) -> None:
        self.root = len(tape.roots)
        tape.roots.append(path)

    def refuse_records(self) -> None:
        """The first half of closing: the last step has ended, and the sources are about to be removed."""
        self.closed = True

    def close(self) -> None:
        """Forget all tensors, and take the mode off this thread. It takes no lock, which a fork may have copied."""
        self.live, self.closed = False, True
        self.values.close()
        self.threads.drop_mode(self.thread())

    def open_step(self, step: int) -> None:
        """End the open step, if any, and begin `step`. Between two selected steps, other threads go on recording."""
        failures.raise_held()
        tokens = self._tokens if self._steps_are_tokens else None
        is_selected = step in self.config.steps and (tokens is None or tokens[0] <= step <= tokens[1])
        with self.lock:
            self.end_step(goes_on=is_selected)
            self.step, self.root = step, None
            self.call_counts.clear()
            self.thread().enter_step(step)
            if is_selected:
                self.writer.put(StepStart(step))
                self._step_open = True
                self._first_value, self._carried_over = self.values.meter.next_id(), set()
            if self.live:
                self._start_afresh()
            self._update_live()

    def end_step(self, goes_on: bool = False) -> None:
        """Unless recording `goes_on` in another step, the calls that other threads are inside lose their records."""
        self.thread()  # so that the short path, which takes no lock, knows of this thread
        with self.lock:
            if self._step_open:
                for callback in self._before_step_ends:
                    callback()
                if self.live and not goes_on and self.threads.others_are_mid_call():
                    lost = f"Recording stopped after step {self.step} while another thread was inside a call"
                    self.note(f"{lost}, so the dump is incomplete.", lost=True)
                self.writer.put(StepEnd(self.step))
            self._step_open = False
            self.live &= goes_on

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._update_live()

    def add_switch(self) -> Callable[[bool], None]:
        """Returns what sets `enabled`."""
        self._has_switch = True
        return self._set_enabled

    def _set_enabled(self, enabled: bool) -> None:
        self.enabled = enabled
        self._update_live()

    def end_warm_up(self) -> None:
        self.warms_up = False
        self._update_live()

    def skips(self) -> bool:
        """Whether `skip_inside` leaves out what this thread does now. A device graph is kept for its later replays."""
        if self.skipped is None or self.tape is not None:
            return False
        thread = self.thread()
        return thread.in_skipped_root if thread.inside_root else self.skipped.are_running()

    def set_displaced(self, displaced: bool) -> None:
        self._displaced = displaced
        self._update_live()

    @property
    def could_record(self) -> bool:
        """Whether records may be wanted later, if not now."""
        return (self.enabled or self._has_switch) and not (self._displaced or self.writer.failed)

    @contextlib.contextmanager
    def diverted_to(self, tape: Tape) -> Iterator[None]:
        """Record into `tape`, even while paused or between selected steps: its replays may be wanted."""
        values, root, step, was_live = self.values, self.root, self.step, self.live
        self.tape, self.values, self.root, self.live = tape, tape.values, None, False
        self._update_live()
        try:
            yield
        finally:
            self.tape, self.values = None, values
            self.root, self.live = (root, was_live) if step == self.step else (None, False)
            self._update_live()

    def is_mid_call(self) -> bool:
        """Whether a root call, backward pass or update that is being recorded has not returned yet."""
        return self.live and any(state.is_mid_call for state in self.threads.alive())

    def _update_live(self) -> None:
        with self.lock:
            is_stopped = self.paused or self.warms_up or self._displaced or self.writer.failed
            live = self._step_open and self.enabled and not is_stopped
            if self.tape is not None:
                live = self.tape.records
            self.interruptions += not live
            if live and not self.live:
                self._start_afresh()
            self.live = live
        self.sync_mode()

    def _start_afresh(self) -> None:
        self.values.forget()
        self.values.meter.sketched.clear()
        self.thread().skip_new_nodes()

    def sync_mode(self) -> None:
        self.threads.sync_mode(self.live)

    def wants(self, phase: str, root: int | None) -> bool:
        tokens = self._tokens
        if tokens is not None and not (self._steps_are_tokens or self.tape or tokens[0] <= (root or 0) <= tokens[1]):
            return False
        return self.live and phase in self._phases and (self.skipped is None or not self.skips())

    @accelerated
    def open_frame(self, thread: ThreadState, path: str, recomputed: bool) -> Frame:
        counts = self.call_counts if self.tape is None else self.tape.call_counts
        with self.lock:
            call = counts[path, recomputed]
            counts[path, recomputed] = call + 1
        outer = thread.frame
        root = outer.root if outer is not None else self.root if thread.root is None or self.tape else thread.root
        frame = Frame(path, outer, call, root, self.step)
        frame.recomputed = recomputed
        if recomputed and outer is None:
            origin = self.origin_of(thread, internals.current_node())
            frame.outer, frame.root = origin.frame, origin.root
        thread.last_frames[path] = frame
        return frame

    def origin_of(self, thread: ThreadState, node: Any) -> Origin:
        """The forward call behind the node that is running."""
        if isinstance(node, internals.LEAF_NODE):
            name = self.values.name_of(node.variable)  # type: ignore[attr-defined]
            for state in self.passes.forward_threads(thread) if name is not None else ():
                if (frame := state.last_frames.get((name or "").rpartition(".")[0])) is not None:
                    return Origin(frame, frame.id, frame.source, frame.root)
        else:
            number = internals.node_number(node)
            for state in self.passes.forward_threads(thread):
                if (origin := state.origin_of(number)) is not None:
                    return origin
        return Origin(None, None, None, self.root)

    @accelerated
    def emit(self, call: Call, source: Source | None, began_in_step: int) -> None:
        """Queue a record. With `on_nonfinite="raise"` this raises NonFiniteError."""
        if self.tape is not None:
            self.tape.add(call, source)
            return
        if self.closed:
            return
        with self.lock:
            if not self._step_open:
                return
            if self.threads.are_several or began_in_step != self.step:
                self._carry_over(call)
            if source is not None:
                call.source = source.line.id
                if source.step != self.step:
                    source.step = self.step
                    self.writer.put(source.line)
            self.writer.put(call)
        self.recorded_any = True
        if self.writer.failed:
            self.live = False
        elif self._guard is not None:
            self._guard.check(call, source, self.step)

    def catch_up(self) -> None:
        """Before the next replay of a device graph: the waiting that an earlier replay may have ruled out."""
        self.writer.make_room(replays_are_released=True)
        if self._guard is not None:
            self._guard.catch_up(replays_are_released=True)

    def raise_late_errors(self) -> None:
        """Those that the writer's thread has met on the user's behalf."""
        failures.raise_held()
        if self._guard is not None:
            self._guard.raise_found()

    def _carry_over(self, call: Call) -> None:
        """A step can be read alone, so it repeats the lines of the values that its calls took from earlier steps."""
        first = self._first_value
        for _, known, _, _ in (*call.inputs, *call.outputs):
            for each in (known.base, known):
                if each is not None and each.id < first and each.id not in self._carried_over:
                    self._carried_over.add(each.id)
                    self.writer.put(Unfinished(each.line, None, None))  # the writer may still have to complete it

    def note(self, message: str, lost: bool = False, aloud: bool = False) -> None:
        """Say once in the dump, and `aloud` on the console, what was skipped. `lost` marks the dump as incomplete."""
        if message not in self._notes and (len(self._notes) < _MOST_NOTES or (lost and not self._has_warned)):
            self._notes.add(message)
            self.writer.note(message, lost)
            if aloud:
                warn(message)

    @property
    def has_device_failed(self) -> bool:
        return failures.INCOMPLETE in self._notes

    @contextlib.contextmanager
    def guarded(self, doing: str) -> Iterator[None]:
        """Paths that run for each operator or module spell this out, which is faster."""
        try:
            with internals.no_torch_function():
                yield
        except Exception as error:
            self.fault(doing, error)

    def fault(self, doing: str, error: Exception) -> None:
        """A fault of ours costs a record, never the user's run. An error that is the user's is raised again."""
        if isinstance(error, NonFiniteError):
            raise error
        if failures.is_device_failure(error):
            self.note(failures.INCOMPLETE, lost=True, aloud=True)
            raise error
        message = f"A record is missing, because {doing} failed ({type(error).__name__}: {error})."
        self.note(message, lost=True)
        if not self._has_warned:
            self._has_warned = True
            warn(f"{message} The run goes on, and the dump lists any further faults.")
