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
from npu_probe.recording import torch_internals as internals
from npu_probe.recording.context import Frame, Origin, ThreadState
from npu_probe.recording.memory import Known
from npu_probe.recording.meter import Meter
from npu_probe.recording.naming import Names
from npu_probe.recording.nonfinite import NonFiniteGuard
from npu_probe.recording.selection import Selection
from npu_probe.recording.sources import Source, Sources
from npu_probe.recording.values import Values
from npu_probe.storage.format import CallLine, StepEnd, StepStart
from npu_probe.storage.writer import Unfinished, Writer

if TYPE_CHECKING:
    from npu_probe.recording.graphs.tape import Tape

Call = CallLine[Known]
_MOST_NOTES = 200


class _Farewell:
    """Takes the mode off a thread that ends. Left on, C++ frees it later, and aborts a process that is exiting."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = weakref.ref(recorder)
        self._thread = threading.get_ident()

    def __del__(self, current: Callable[[], int] = threading.get_ident) -> None:
        recorder = self._recorder()
        if recorder is not None and recorder.mode is not None and current() == self._thread and not recorder.closed:
            internals.set_mode(recorder.mode, False)


class Recorder:
    def __init__(self, config: Config, writer: Writer, models: Iterable[nn.Module] | None) -> None:
        self.config = config
        self.writer = writer
        self.names = Names(models)
        self.selection = Selection(config)
        self.sources = Sources()
        self.meter = Meter(config, writer, self.note)
        self.values = Values(self.meter, sees_writes=config.level != "L0")
        self.next_id = itertools.count().__next__
        self.step = 0
        self.root: int | None = None  # the index of this step's latest root call
        self.live = False  # records are wanted now
        self.closed = False
        self.recorded_any = False
        self.backward_pass = 0
        self.backward_callers: list[tuple[ThreadState, bool]] = []  # and whether they asked for create_graph
        self.last_frames: dict[str, Frame] = {}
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
            self._threads.add(state)
            self._local.farewell = _Farewell(self)
        return state

    def open_step(self, step: int) -> None:
        """End the open step, if any, and begin `step`."""
        self.end_step()
        self.step, self.root = step, None
        self.call_counts.clear()
        self.last_frames.clear()
        for state in list(self._threads):
            state.age_origins()
        tokens = self.config.token_range if self.steps_are_tokens else None
        if step in self.config.steps and (tokens is None or tokens[0] <= step <= tokens[1]):
            self.writer.put(StepStart(step))
            self._step_open = True
        self._update_live()

    def end_step(self) -> None:
        if self._step_open:
            for callback in self.before_step_ends:
                callback()
            self.writer.put(StepEnd(self.step))
        self._step_open = self.live = False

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
        return self.live and any(t.inside_root or t.backward_depth or t.updating for t in list(self._threads))

    def _update_live(self) -> None:
        was_live = self.live
        self.live = self._step_open and self.enabled and not (self.paused or self._displaced or self.writer.failed)
        if self.tape is not None:
            self.live = self.tape.records
        self.interruptions += not self.live
        if self.live and not was_live:
            self.values.forget()
            self.thread().skip_new_nodes()
        self.sync_mode()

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
        call = counts[path, recomputed]
        counts[path, recomputed] += 1
        outer = thread.frame
        frame = Frame(path, outer, call, self.root if outer is None else outer.root, self.step)
        frame.recomputed = recomputed
        if recomputed and outer is None:
            origin = self.origin_of(thread, internals.current_node())
            frame.outer, frame.root = origin.frame, origin.root
        self.last_frames[path] = frame
        return frame

    def origin_of(self, thread: ThreadState, node: Any) -> Origin:
        """The forward call behind the node that is running. On a device, backward has a thread of its own."""
        if isinstance(node, internals.LEAF_NODE):
            name = self.values.name_of(node.variable)  # type: ignore[attr-defined]
            frame = None if name is None else self.last_frames.get(name.rpartition(".")[0])
            if frame is not None:
                return Origin(frame, frame.id, frame.source, frame.root)
        else:
            number = internals.node_number(node)
            callers = [thread] if thread.backward_depth else []
            callers += [state for state, _ in reversed(self.backward_callers)]
            for state in (*callers, *self._threads):
                if (origin := state.origin_of(number)) is not None:
                    return origin
        return Origin(None, None, None, self.root)

    def backward_id(self, frame: Frame | None) -> int | None:
        """The id of the backward record of a module call, which its operators need before it is complete."""
        while frame is not None and (frame.id is None or frame.path != frame.module_path):  # a stage has none
            frame = frame.outer
        if frame is None:
            return None
        if frame.backward_id is None or frame.backward_id[0] != self.backward_pass:
            frame.backward_id = self.backward_pass, self.next_id()
        return frame.backward_id[1]

    def emit(self, call: Call, source: Source | None, began_in_step: int) -> None:
        """Queue a record. With `on_nonfinite="raise"` this raises NonFiniteError."""
        if self.tape is not None:
            self.tape.add(call, source)
            return
        if not self._step_open:
            return
        if began_in_step != self.step:  # a step can be read alone, so it needs its own copy of the inputs
            for _, known, _, _ in call.inputs:
                for each in (known,) if known.base is None else (known.base, known):
                    self.writer.put(Unfinished(each.line, None, None))  # the writer may still have to complete it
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
