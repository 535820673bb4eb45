"""The state that all sources of one capture share, and the one way their records reach the writer."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from npu_probe.config import Config
from npu_probe.errors import NonFiniteError, warn
from npu_probe.recording.call_sites import CallSites, Source
from npu_probe.recording.context import BackwardPass, Frame, Origin, ThreadState
from npu_probe.recording.naming import Names
from npu_probe.recording.nonfinite import NonFiniteGuard
from npu_probe.recording.selection import Selection
from npu_probe.recording.shims import internals
from npu_probe.recording.values.measuring import Meter
from npu_probe.recording.values.memory import Known
from npu_probe.recording.values.tracking import Values
from npu_probe.storage.format import CallLine, StepEnd, StepStart
from npu_probe.storage.writer import Unfinished, Writer

if TYPE_CHECKING:
    from npu_probe.recording.tape import Tape

Call = CallLine[Known]
_MOST_NOTES = 200


class _ModeRemover:
    """Takes the mode off a thread that ends. Left on, C++ frees it later, and aborts a process that is exiting."""

    def __init__(self, recorder: Recorder, state: ThreadState) -> None:
        self._recorder = weakref.ref(recorder)
        self._state = state
        self._thread = threading.get_ident()

    def __del__(self, current: Callable[[], int] = threading.get_ident) -> None:
        recorder = self._recorder()
        if recorder is not None and recorder.mode is not None and current() == self._thread and self._state.has_mode:
            internals.set_mode(recorder.mode, False)
            self._state.has_mode = False


class Recorder:
    def __init__(self, config: Config, writer: Writer, models: Iterable[nn.Module] | None) -> None:
        self.config = config
        self.writer = writer
        self.names = Names(models)
        self.selection = Selection(config)
        self.call_sites = CallSites()
        self.meter = Meter(config, writer, self.note)
        self.values = Values(self.meter, sees_writes=config.level != "L0")
        self.next_id = itertools.count().__next__
        self.step = 0
        self.root: int | None = None  # the index of this step's latest root call
        self.live = False  # records are wanted now
        self.closed = False
        self.recorded_any = False
        self.lock = threading.RLock()  # held to queue a record, to count a call, and to change the step
        self.backward_passes: list[BackwardPass] = []  # those that are running, in any thread
        self.unseen_pass_id = -1  # stands in where we do not see passes begin; the compiled source counts it down
        self.before_step_ends: list[Callable[[], None]] = []
        self.at_root_calls: list[Callable[[], None]] = []
        self.at_constants: list[Callable[[Tensor, str], None]] = []  # told of each parameter and buffer, once a step
        self.interruptions = 0  # how often recording has stopped while the run went on
        self.sees_operators = config.level in ("mix", "L1", "L2")  # otherwise only watches and stages need the mode
        self.mode: internals.TorchDispatchMode | None = None
        self.tape: Tape | None = None  # takes the records while a device graph is being captured
        self.every_thread_keeps_mode = False
        self.steps_are_tokens = False  # each root call is a step, so `token_range` selects steps
        self.paused = False
        self.enabled = config.enabled
        self._displaced = False  # another capture has taken over
        self._step_open = False
        self._first_value = 0  # the values with lower ids were made in earlier steps
        self._carried_over: set[int] = set()  # those of them whose lines this step repeats
        self._is_threaded = False
        self.call_counts: Counter[tuple[str, bool]] = Counter()
        self._notes: set[str] = set()
        self._has_warned = False
        self._local = threading.local()
        self._threads: weakref.WeakSet[ThreadState] = weakref.WeakSet()
        self._thread_numbers = itertools.count()
        self._guard = None if config.on_nonfinite == "record" else NonFiniteGuard(config.on_nonfinite, writer)

    def thread(self) -> ThreadState:
        try:
            state: ThreadState = self._local.state
        except AttributeError:
            state = self._local.state = ThreadState(next(self._thread_numbers))
            state.keeps_mode = self.every_thread_keeps_mode
            self._is_threaded |= state.number > 0
            with self.lock if not self.closed else contextlib.nullcontext():  # a fork may have copied it locked
                self._threads.add(state)
            self._local.mode_remover = _ModeRemover(self, state)
        return state

    def threads(self) -> list[ThreadState]:
        """The live threads that have reached us."""
        with self.lock:
            return list(self._threads)

    def others_are_mid_call(self) -> bool:
        own = self.thread()
        return self._is_threaded and any(state.is_mid_call for state in self.threads() if state is not own)

    def open_step(self, step: int) -> None:
        """End the open step, if any, and begin `step`. Between two selected steps, other threads go on recording."""
        tokens = self.config.token_range if self.steps_are_tokens else None
        is_selected = step in self.config.steps and (tokens is None or tokens[0] <= step <= tokens[1])
        with self.lock:
            self.end_step(goes_on=is_selected)
            self.step, self.root = step, None
            self.call_counts.clear()
            self.thread().enter_step(step)
            if is_selected:
                self.writer.put(StepStart(step))
                self._step_open = True
                self._first_value, self._carried_over = self.meter.next_id(), set()
            if self.live:
                self._start_afresh()
            self._update_live()

    def end_step(self, goes_on: bool = False) -> None:
        """Unless recording `goes_on` in another step, the calls that other threads are inside lose their records."""
        with self.lock:
            if self._step_open:
                for callback in self.before_step_ends:
                    callback()
                if self.live and not goes_on and self.others_are_mid_call():
                    lost = f"Recording stopped after step {self.step} while another thread was inside a call"
                    self.note(f"{lost}, so the dump is incomplete.", lost=True)
                self.writer.put(StepEnd(self.step))
            self._step_open = False
            self.live &= goes_on

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._update_live()

    def set_enabled(self, enabled: bool) -> None:
        self.enabled = enabled
        self._update_live()

    def set_displaced(self, displaced: bool) -> None:
        self._displaced = displaced
        self._update_live()

    @property
    def could_record(self) -> bool:
        """Whether records may be wanted later, if not now."""
        return not (self._displaced or self.writer.failed)

    @contextlib.contextmanager
    def diverted_to(self, tape: Tape) -> Iterator[None]:
        """Record into `tape`, even while paused or between selected steps: its replays may be wanted."""
        meter, values, root, step, was_live = self.meter, self.values, self.root, self.step, self.live
        self.tape, self.meter, self.values, self.root, self.live = tape, tape.meter, tape.values, None, False
        self._update_live()
        try:
            yield
        finally:
            self.tape, self.meter, self.values = None, meter, values
            self.root, self.live = (root, was_live) if step == self.step else (None, False)
            self._update_live()

    def is_mid_call(self) -> bool:
        """Whether a root call, backward pass or update that is being recorded has not returned yet."""
        return self.live and any(state.is_mid_call for state in self.threads())

    def _update_live(self) -> None:
        with self.lock:
            live = self._step_open and self.enabled and not (self.paused or self._displaced or self.writer.failed)
            if self.tape is not None:
                live = self.tape.records
            self.interruptions += not live
            if live and not self.live:
                self._start_afresh()
            self.live = live
        self.sync_mode()

    def _start_afresh(self) -> None:
        self.values.forget()
        self.thread().skip_new_nodes()

    def sync_mode(self) -> None:
        """Have the dispatch mode on this thread only while it is needed: even an idle one costs time."""
        if self.mode is not None and internals.current_node() is None:  # backward restores the stack after each node
            thread = self.thread()
            wanted = self.live and (thread.keeps_mode or thread.inside_root or thread.backward_depth > 0)
            # The stack alone would mislead: torch takes modes off it for a while, and then puts them back.
            if wanted != thread.has_mode and internals.set_mode(self.mode, wanted):
                thread.has_mode = wanted

    def wants(self, phase: str, root: int | None) -> bool:
        tokens = self.config.token_range
        if tokens is not None and not (self.steps_are_tokens or self.tape or tokens[0] <= (root or 0) <= tokens[1]):
            return False
        return self.live and phase in self.config.phases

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

    def running_pass(self) -> BackwardPass | None:
        """For code that runs in a backward pass: which one. On a device, backward has a thread of its own."""
        running = self.backward_passes[:]
        if len(running) < 2:
            return running[0] if running else None
        if (tagged := internals.backward_tag()) in running:
            return running[running.index(tagged)]
        thread = self.thread()
        return next((each for each in reversed(running) if each.caller is thread), running[-1])

    def pass_id(self) -> int:
        running = self.running_pass()
        return self.unseen_pass_id if running is None else running.id

    def origin_of(self, thread: ThreadState, node: Any) -> Origin:
        """The forward call behind the node that is running."""
        if isinstance(node, internals.LEAF_NODE):
            name = self.values.name_of(node.variable)  # type: ignore[attr-defined]
            for state in self._forward_threads(thread) if name is not None else ():
                if (frame := state.last_frames.get((name or "").rpartition(".")[0])) is not None:
                    return Origin(frame, frame.id, frame.source, frame.root)
        else:
            number = internals.node_number(node)
            for state in self._forward_threads(thread):
                if (origin := state.origin_of(number)) is not None:
                    return origin
        return Origin(None, None, None, self.root)

    def _forward_threads(self, thread: ThreadState) -> Iterator[ThreadState]:
        """Those that may have made the running node, the likeliest first. Each thread numbers its nodes from 0."""
        if thread.backward_depth:
            yield thread
        own = self.pass_id()
        yield from (each.caller for each in reversed(self.backward_passes[:]) if each.id == own)
        yield from self.threads()

    def backward_id(self, frame: Frame | None) -> int | None:
        """The id of the backward record of a module call, which its operators need before it is complete."""
        while frame is not None and (frame.id is None or frame.path != frame.module_path):  # a stage has none
            frame = frame.outer
        if frame is None:
            return None
        pass_id = self.pass_id()
        if frame.backward_id is None or frame.backward_id[0] != pass_id:
            frame.backward_id = pass_id, self.next_id()
        return frame.backward_id[1]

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
            if self._is_threaded or began_in_step != self.step:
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

    def _carry_over(self, call: Call) -> None:
        """A step can be read alone, so it repeats the lines of the values that its calls took from earlier steps."""
        first = self._first_value
        for _, known, _, _ in (*call.inputs, *call.outputs):
            for each in (known.base, known):
                if each is not None and each.id < first and each.id not in self._carried_over:
                    self._carried_over.add(each.id)
                    self.writer.put(Unfinished(each.line, None, None))  # the writer may still have to complete it

    def note(self, message: str, lost: bool = False) -> None:
        """Say once in the dump what was skipped. `lost` marks the dump as incomplete."""
        if message not in self._notes and (len(self._notes) < _MOST_NOTES or (lost and not self._has_warned)):
            self._notes.add(message)
            self.writer.note(message, lost)

    @contextlib.contextmanager
    def guarded(self, doing: str) -> Iterator[None]:
        """Paths that run for each operator or module spell this out, which is faster."""
        try:
            with internals.no_torch_function():
                yield
        except NonFiniteError:
            raise
        except Exception as error:
            self.fault(doing, error)

    def fault(self, doing: str, error: Exception) -> None:
        """A fault of ours costs a record, never the user's run."""
        message = f"A record is missing, because {doing} failed ({type(error).__name__}: {error})."
        self.note(message, lost=True)
        if not self._has_warned:
            self._has_warned = True
            warn(f"{message} The run goes on, and the dump lists any further faults.")
