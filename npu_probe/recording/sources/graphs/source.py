"""Follows the capture and the replays of each NPUGraph and CUDAGraph."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch

from npu_probe.ascend import graph_runtime
from npu_probe.ascend.imports import when_imported
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals, patches
from npu_probe.recording.sources.graphs.replay import Replay
from npu_probe.recording.stepping import Stepper
from npu_probe.recording.tape import Tape
from npu_probe.storage.writer import Unfinished
from npu_probe.summary import batches, measure, streams

_COMPILERS = (internals.INDUCTOR_MODULES, *graph_runtime.COMPILERS)
_WARM_UPS = (internals.CUDA_WARM_UP, graph_runtime.WARM_UP)
_COMPILERS_GRAPH = "Operators inside the device graphs that torch.compile captures have no records."
_UNKNOWN_GRAPH = (
    "A device graph was captured before this recording began, so its replays have no records. "
    "Start recording before the graph is captured; recording may be paused there."
)

# A graph writes to our buffers at each replay, also after the probe has closed.
_buffers: weakref.WeakKeyDictionary[Any, list[list[Unfinished]]] = weakref.WeakKeyDictionary()
_buffers_of_unseen_graphs: list[list[Unfinished]] = []  # of probes that began and ended within one capture


class DeviceGraphs:
    def __init__(self, recorder: Recorder, stepper: Stepper) -> None:
        self._recorder = recorder
        self._stepper = stepper
        self._tapes: weakref.WeakKeyDictionary[Any, Tape] = weakref.WeakKeyDictionary()
        self._call_ids: dict[int | None, int] = {}
        self._graph: Any = None  # the one being captured, if we saw it begin
        self._undo = contextlib.ExitStack()
        self._capture = contextlib.ExitStack()
        self._followed: set[type] = set()  # torch_npu's `transfer_to_npu` makes CUDAGraph a name of NPUGraph

    def install(self) -> Callable[[], None]:
        self._follow(torch.cuda.CUDAGraph)
        self._undo.callback(graph_runtime.when_graphs_load(self._follow_npu))
        for module, name in _WARM_UPS:
            self._undo.callback(when_imported(module, functools.partial(self._follow_warm_up, module, name)))
        if streams.is_capturing_anywhere():
            self._start_tape(self._is_worth_recording())
        return self._uninstall

    def _uninstall(self) -> None:
        if (tape := self._recorder.tape) is not None:
            self._keep(self._graph, tape)
            self._stop_tape()
        self._tapes.clear()
        self._undo.close()

    def _follow_npu(self, graphs: ModuleType) -> None:
        if hasattr(graphs, "NPUGraph"):
            self._follow(graphs.NPUGraph)
        for names in (graph_runtime.TASK_GROUP, graph_runtime.TASK_UPDATE):
            if all(hasattr(graphs, name) for name in names):
                self._keep_out(graphs, *names)

    def _follow(self, graph_class: type) -> None:
        if graph_class in self._followed:
            return
        self._followed.add(graph_class)
        self._wrap(graph_class, "capture_begin", self._begin)
        self._wrap(graph_class, "capture_end", self._end)
        self._wrap(graph_class, "replay", self._replay)
        self._wrap(graph_class, "reset", self._reset)

    def _follow_warm_up(self, module: str, name: str) -> None:
        if hasattr(node_class := getattr(sys.modules[module], name, None), "run"):
            self._wrap(node_class, "run", self._warm_up)

    def _wrap(self, owner: object, name: str, around: Callable[[Any, Callable[[], Any]], Any]) -> None:
        """`around` gets the first argument, and the call to make."""
        recorder = self._recorder
        undo = patches.observe_graph_method(
            owner, name, lambda first, call: call() if recorder.closed else around(first, call)
        )
        self._undo.callback(undo)

    def _begin(self, graph: Any, begin: Callable[[], Any]) -> Any:
        recorder = self._recorder
        if recorder.tape is not None:
            return begin()
        with recorder.guarded("preparing for the capture of a device graph"):
            recorder.values.arrivals.end_step()
            recorder.writer.flush()  # from here on it gets nothing that needs the device
            recorder.writer.replays.forget()
            if self._measures():
                with internals.unobserved():
                    measure.prepare_for_capture(_device_of(graph))
        with self._mode_off():
            result = begin()
        self._tapes.pop(graph, None)
        self._graph = graph
        self._start_tape(self._is_worth_recording())
        return result

    def _warm_up(self, _: object, run: Callable[[], Any]) -> Any:
        """A compiler first runs its graph eagerly in the graphs' memory pool, and raises if a buffer stays there."""
        recorder = self._recorder
        if recorder.tape is not None:
            return run()
        if recorder.live:
            recorder.note(_COMPILERS_GRAPH)
        self._start_tape(records=False)
        try:
            return run()
        finally:
            self._stop_tape()
            recorder.values.forget()

    def _measures(self) -> bool:
        return self._recorder.could_record and self._recorder.config.task != "structure"

    def _is_worth_recording(self) -> bool:
        return self._recorder.could_record and not _is_called_by_compiler()

    def _start_tape(self, records: bool) -> None:
        recorder, thread = self._recorder, self._recorder.thread()
        tape = Tape(recorder.config, recorder.values, thread.frame, recorder.note, records)
        if records:
            with recorder.guarded("beginning the capture of a device graph"):
                tape.values.note_versions(recorder.names.all_constants())
        self._capture.callback(self._put_mode_back)
        self._capture.callback(setattr, thread, "keeps_mode", thread.keeps_mode)
        self._capture.callback(tape.values.arrivals.close)
        self._capture.enter_context(recorder.diverted_to(tape))
        thread.keeps_mode = True
        recorder.sync_mode()
        self._lift_mode()

    def _stop_tape(self) -> None:
        self._graph = None
        with internals.unobserved():
            batches.close_captured(is_capturing_still=False)
        self._capture.close()

    def _end(self, graph: Any, end: Callable[[], Any]) -> Any:
        tape = self._recorder.tape
        if tape is None or (self._graph is not None and self._graph is not graph):
            return end()
        self._keep(graph, tape)
        try:
            with self._recorder.guarded("ending the capture of a device graph"), internals.unobserved():
                tape.values.finish()
                batches.close_captured(is_capturing_still=True)
            with self._mode_off():
                result = end()
        finally:
            self._stop_tape()
        if tape.records:
            self._tapes[graph] = tape
        return result

    def _keep(self, graph: Any, tape: Tape) -> None:
        (_buffers_of_unseen_graphs if graph is None else _buffers.setdefault(graph, [])).append(tape.lines)

    def _reset(self, graph: Any, reset: Callable[[], Any]) -> Any:
        result = reset()
        if self._graph is graph:
            self._stop_tape()
        self._tapes.pop(graph, None)
        _buffers.pop(graph, None)
        return result

    def _replay(self, graph: Any, launch: Callable[[], Any]) -> Any:
        recorder, replay = self._recorder, None
        is_followed = recorder.tape is None
        if is_followed:
            with recorder.guarded("preparing for the replay of a device graph"):
                recorder.catch_up()
                if self._measures():
                    with internals.unobserved():
                        measure.prepare_for_replay(_device_of(graph))
                replay = self._announce(graph, self._tapes.get(graph))
        with self._mode_off():  # the runtime sets the graph's random seed with operators of its own
            result = launch()
        if is_followed and recorder.could_record:
            with recorder.guarded("reading the replay of a device graph"):
                recorder.writer.replays.note_launch(streams.mark(_device_of(graph)))
                recorder.values.doubt()
                for call, source in replay.record() if replay else ():
                    recorder.emit(call, source, recorder.step)
        return result

    def _announce(self, graph: Any, tape: Tape | None) -> Replay | None:
        """Counts the replay that is about to be launched. Returns it if it gets records."""
        recorder = self._recorder
        by_compiler = tape is None and _is_called_by_compiler()
        first_root = None
        if not (by_compiler or recorder.thread().inside_root or internals.current_node() is not None):
            first_root = self._stepper.before_replay(tape.roots if tape and tape.roots else [f"graph {id(graph)}"])
        if tape is not None:
            tape.replays += 1
            if tape.updates:
                self._stepper.note_update()
        if not recorder.live:
            return None
        if tape is not None:
            return Replay(recorder, tape, self._call_ids, first_root)
        recorder.values.forget()  # it may write anywhere
        if by_compiler:
            recorder.note(_COMPILERS_GRAPH)
        elif any(recorder.wants(phase, recorder.root) for phase in recorder.config.phases):
            recorder.note(_UNKNOWN_GRAPH, lost=True, aloud=True)
        return None

    def _keep_out(self, graphs: ModuleType, begin: str, end: str) -> None:
        """A task group takes one operator's kernels, and would update or refuse ours."""
        recorder, inside = self._recorder, contextlib.ExitStack()

        def enter(stream: Any, call: Callable[[], Any]) -> Any:
            if stream is not None and recorder.tape is None:
                with recorder.guarded("preparing for the update of a task group"), internals.unobserved():
                    batches.close_on(stream.stream_id)
            result = call()
            if inside.enter_context(self._mode_off()) and recorder.tape is not None:
                recorder.note("Operators in task groups that the model opens itself have no records.")
            return result

        def leave(_: object, call: Callable[[], Any]) -> Any:
            with inside:
                return call()

        self._wrap(graphs, begin, enter)
        self._wrap(graphs, end, leave)

    @contextlib.contextmanager
    def _mode_off(self) -> Iterator[bool]:
        """Yields whether operators were being watched."""
        mode, thread = self._recorder.threads.mode, self._recorder.thread()
        if mode is None or not internals.set_mode(mode, False):
            yield False
            return
        had_mode, thread.has_mode = thread.has_mode, False  # if no end follows, the next root call brings it back
        try:
            yield True
        finally:
            if not self._recorder.closed:
                internals.set_mode(mode, True)
                thread.has_mode = had_mode
                self._lift_mode()

    def _lift_mode(self) -> None:
        """Below the mode of `auto_dispatch_capture`, we would run inside the task groups that it opens."""
        if self._recorder.threads.mode is not None and self._recorder.tape is not None:
            internals.lift_mode(self._recorder.threads.mode, graph_runtime.opens_task_groups)

    def _put_mode_back(self) -> None:
        with self._mode_off():  # it returns at the bottom, so the vendor's mode pops itself and not ours
            pass
        self._recorder.sync_mode()


def _device_of(graph: Any) -> torch.device:
    kind = "npu" if isinstance(graph, getattr(getattr(torch, "npu", None), "NPUGraph", ())) else "cuda"
    return torch.device(kind, getattr(torch, kind).current_device())


def _is_called_by_compiler() -> bool:
    """A compiler accounts for each allocation in its graphs' memory pool, so our buffers cannot be there."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_COMPILERS):
        frame = frame.f_back
    return frame is not None
