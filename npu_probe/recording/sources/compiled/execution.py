"""Records one call of a compiled graph: its forward run, and any backward run that follows."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from npu_probe.recording.active import active_capture
from npu_probe.recording.context import Call, Frame
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import compiler, internals
from npu_probe.recording.sources.compiled.callers import find_callers
from npu_probe.recording.sources.compiled.ledger import FLAGS, Ledger, Opened
from npu_probe.recording.sources.compiled.outline import Outline, Scope
from npu_probe.recording.sources.compiled.plan import Entry, Plan
from npu_probe.recording.sources.compiled.writes import Writes
from npu_probe.recording.values.memory import Known
from npu_probe.storage import format as fmt
from npu_probe.storage.format import CallLine, Port

_LINK = "npu_probe"  # the key of a forward call in its autograd node's metadata
_UNSAVED = Choice(record=True, save=False, any_size=False)
_NO_TENSOR = torch.Tensor()  # the meter takes only the device from it


class _Current(threading.local):
    execution: Execution | None = None


_current = _Current()


class Execution:
    """It lives as long as the autograd graph, and holds no tensor."""

    def __init__(self, ledger: Ledger, outline: Outline) -> None:
        self.ledger, self.recorder, self._outline = ledger, ledger.recorder, outline
        self._calls: list[Opened | None] = []  # one for each of the outline's
        self._known: dict[int, Known] = {}  # by stamp
        self._forward: GraphRun | None = None
        self._has_inputs = self._has_outputs = False  # the graph's are those of the module around it

    @staticmethod
    def current() -> Execution | None:
        return _current.execution

    @staticmethod
    def of_backward() -> Execution | None:
        node = internals.current_node()
        return None if node is None else node.metadata.get(_LINK)

    def call(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        thread = self.recorder.thread()
        with self.recorder.lock:
            thread.graph_depth += 1
        try:
            return self._call(compiled, arguments)
        finally:
            thread.graph_depth -= 1

    def _call(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        writes = None
        with self.recorder.guarded("reading the inputs of a compiled graph"):
            if self._begin(arguments):
                writes = Writes(self.recorder, self._outline, arguments, self._known)
        first_node = internals.next_node_number()
        outer, _current.execution = _current.execution, None if writes is None else self
        results = None
        try:
            results = compiled(*arguments)
            return results
        finally:
            _current.execution = outer
            if writes is not None:
                with self.recorder.guarded("reading the results of a compiled graph"):
                    self._link(results, first_node)
                    unowned = writes.measure(self._calls, results)
                    self._finish(raised=results is None)
                    if unowned is not None:
                        self.recorder.emit(unowned, None, self.recorder.step)

    def _begin(self, arguments: Sequence[Any]) -> bool:
        recorder, outline = self.recorder, self._outline
        if recorder.skips():
            return False
        callers = find_callers(outline.code)
        around = self.ledger.enter(callers, outline.code.co_name)
        if not recorder.live:
            return False
        self._calls.append(around)
        self._has_inputs, self._has_outputs = callers.starts_forward, callers.in_forward and outline.reaches_return
        for call in outline.calls[1:]:
            outer, module = self.opened(call.scope[:-1]), call.find(callers.variables)
            if module is None or (outer is around and around is not None and module is around.module()):
                # Dynamo compiles torch's own modules through a function that calls them.
                self._has_inputs |= module is not None
                self._has_outputs |= module is not None and outline.reaches_return
                self._calls.append(outer)
                continue
            if outer is None:
                self.ledger.count_inlined_root(callers)
            opened = self.ledger.open_call(module, outer)
            opened.frame.source = call.line and recorder.call_sites.at(*call.line)
            self._calls.append(opened)
        choice = recorder.selection.choose(around.frame.path, around.op) if around else _UNSAVED
        for stamp, argument in zip(outline.arguments, arguments, strict=False):
            if (
                stamp is not None
                and isinstance(argument, torch.Tensor)
                and not isinstance(argument, torch.nn.Parameter)
            ):
                self._known[stamp] = recorder.values.read(argument, "activation", choice)
        return True

    def opened(self, scope: Scope) -> Opened | None:
        return self._calls[scope[-1] if scope else 0]

    def ports(self) -> Iterator[tuple[int, Choice]]:
        """The stamps of the values that module records refer to."""
        for opened, edges in zip(self._calls, self._outline.calls, strict=True):
            if opened is not None and opened.call is not None:
                choice = self.recorder.selection.choose(opened.frame.path, opened.op)
                yield from ((stamp, choice) for stamp in (*edges.inputs, *edges.outputs))

    def begin_graph(self, plan: Plan, arguments: list[Any], note: str | None) -> GraphRun | None:
        run = None
        if self.recorder.live:
            with self.recorder.guarded("reading the inputs of a compiled graph"):
                if note is not None:
                    self.recorder.note(note)
                if plan.is_backward:
                    self._begin_backward()
                run = GraphRun(self, plan, arguments)
                self._forward = None if plan.is_backward else run
        return run

    @internals.hide_from_dynamo(callees_too=True)
    def _begin_backward(self, *_: object) -> None:
        if self.recorder.live:
            with self.recorder.guarded("following a compiled backward pass"):
                self.ledger.close_calls()
                self.ledger.note_backward([each for each in self._calls if each is not None])

    def _link(self, results: Any, first_node: int) -> None:
        """Leave word for the backward run on its autograd node. Without one, only the pass's end is seen."""
        results = results if isinstance(results, list | tuple) else [results]
        starts = {each.grad_fn for each in results if isinstance(each, torch.Tensor)} - {None}
        seen: set[Any] = set()
        unvisited: list[Any] = list(starts)
        while unvisited:
            node = unvisited.pop()
            if node is None or node in seen or internals.node_number(node) < first_node:
                continue
            seen.add(node)
            if node.name() == compiler.BACKWARD_NODE:
                node.metadata[_LINK] = self
                return
            unvisited += [target for target, _ in node.next_functions]
        for node in seen & starts:
            node.register_prehook(self._begin_backward)

    def _finish(self, raised: bool) -> None:
        """Emit in the order of the source, each module after its operators."""
        run, self._forward, outline = self._forward, None, self._outline
        due: list[tuple[int, int, Any]] = [(call.last, n, None) for n, call in enumerate(outline.calls) if n]
        if run is not None:
            self._known |= {stamp: run.known[index] for stamp, index in run.plan.values.items() if index in run.known}
            due += [(entry.position, -len(outline.calls), number) for number, entry in enumerate(run.plan.entries)]
        flags = ("intrusive",) * (run is not None and run.plan.intrusive) + ("raised",) * raised
        for _, index, number in sorted(due, key=lambda item: (item[0], item[2] is None, -item[1])):
            if run is not None and number is not None:
                run.emit(number)
            elif (opened := self._calls[index]) is not self.opened(outline.calls[index].scope[:-1]) and opened:
                self._add_ports(opened, index, True, True, flags)
                self.ledger.close_call(opened)
        if self._calls[0] is not None:
            self._add_ports(self._calls[0], 0, self._has_inputs, self._has_outputs, flags)
        self._known = {}

    def _add_ports(self, opened: Opened, index: int, inputs: bool, outputs: bool, flags: tuple[str, ...]) -> None:
        call, edges = opened.call, self._outline.calls[index]
        if call is not None:
            call.flags = tuple(dict.fromkeys(call.flags + flags))
            call.inputs[:0] = self._ports("input", list(edges.inputs)) if inputs else []
            call.outputs += self._ports("output", list(edges.outputs)) if outputs else []

    def _ports(self, stem: str, stamps: list[int]) -> list[Port[Known]]:
        found = []
        for stamp in stamps:
            known = self._known.get(stamp)
            form = self._outline.spots[stamp].form
            if known is None and form is not None and stamp not in self._outline.arguments:
                meter, (shape, dtype) = self.recorder.values.meter, form
                known = self._known[stamp] = meter.describe(_NO_TENSOR, (0, shape, (), dtype), "activation")
                known.line.device = ""
                meter.unmeasured(known, fmt.FUSED)
            if known is not None and known.role == "activation":
                found.append(known)
        return [(stem if len(found) == 1 else f"{stem}.{n}", known, known.role, False) for n, known in enumerate(found)]


class GraphRun:
    """Measures values as their taps fire. While it is entered, an eager probe does not record the same operators."""

    def __init__(self, execution: Execution, plan: Plan, arguments: list[Any]) -> None:
        recorder = self._recorder = execution.recorder
        self.plan = plan
        self.known: dict[int, Known] = {}
        self._execution = execution
        self._role = "gradient" if plan.is_backward else "activation"
        self._ids = [recorder.next_id() for _ in plan.entries]
        self._frames = [opened.frame if (opened := execution.opened(each.scope)) else None for each in plan.entries]
        self._choices = [self._choose(*pair) for pair in zip(plan.entries, self._frames, strict=True)]
        self._wanted = self._wanted_nodes()
        self._caller = recorder.thread().frame
        for index, argument in zip(plan.arguments, arguments, strict=False):
            if isinstance(argument, torch.Tensor) and index in self._wanted:
                self.known[index] = recorder.values.read(argument, self._role, self._wanted[index])

    def _choose(self, entry: Entry, frame: Frame | None) -> Choice:
        choice = self._recorder.selection.choose(frame.path if frame else "", entry.op)
        phase = "backward" if self.plan.is_backward else "forward"
        wanted = self._recorder.wants(phase, frame.root if frame else self._recorder.root)
        wanted &= self._recorder.config.level in ("mix", "L1") and not (frame and frame.mutes)
        return choice._replace(record=choice.record and wanted)

    def _wanted_nodes(self) -> dict[int, Choice]:
        uses = [
            (index, choice)
            for entry, choice in zip(self.plan.entries, self._choices, strict=True)
            if choice.record
            for _, index in entry.inputs + entry.outputs
        ]
        uses += [(self.plan.values[s], choice) for s, choice in self._execution.ports() if s in self.plan.values]
        return dict(sorted(uses, key=lambda use: use[1]))  # the most demanding choice stays

    def __enter__(self) -> None:
        muted = Frame("", self._caller, 0, self._recorder.root, self._recorder.step)
        muted.mutes = muted.recomputed = True
        self._recorder.thread().frame = muted

    def __exit__(self, *_: object) -> None:
        self._recorder.thread().frame = self._caller
        if self.plan.is_backward:
            with self._recorder.guarded("recording a compiled backward graph"):
                for number in range(len(self.plan.entries)):
                    self.emit(number)

    def take(self, index: int, tensor: Any) -> None:
        choice, tap = self._wanted.get(index), self.plan.taps.get(index)
        if choice is None or tap is None or index in self.known or not isinstance(tensor, torch.Tensor):
            return
        values, producer = self._recorder.values, self._ids[tap.entry]
        with self._recorder.guarded("reading a value in a compiled graph"):
            if tap.viewed is None or tap.viewed not in self.known:
                self.known[index] = values.produce(tensor, self._role, choice, producer)
            else:
                view = values.view(tensor, self.known[tap.viewed], self._role, choice, producer)
                is_read = view.measured or (view.borrows and view.role == "parameter")
                self.known[index] = view if is_read else values.read(tensor, self._role, choice)

    def take_results(self, results: Any) -> None:
        results = results if isinstance(results, list | tuple) else [results]
        pairs = {index: result for index, result in zip(self.plan.results, results, strict=False) if index is not None}
        for index in sorted(pairs):
            self.take(index, pairs[index])

    def emit(self, number: int) -> None:
        recorder, entry, frame = self._recorder, self.plan.entries[number], self._frames[number]
        outputs = self._ports(entry.outputs)
        if not (self._choices[number].record and outputs):
            return
        is_backward = self.plan.is_backward and "recomputed" not in entry.flags
        call: Call = CallLine(self._ids[number], "op", "backward" if is_backward else "forward", "", entry.op)
        call.inputs, call.outputs, call.arguments = self._ports(entry.inputs), outputs, entry.arguments
        call.flags = FLAGS + entry.flags + ("intrusive",) * self.plan.intrusive
        call.root, call.thread = recorder.root, recorder.thread().number
        if frame is not None:
            call.module, call.call, call.root = frame.path, frame.call, frame.root
            call.flags += frame.flags + ("recomputed",) * (frame.recomputed and not self.plan.is_backward)
            parent = frame.nearest_recorded()
            call.parent = recorder.passes.record_id(frame) if self.plan.is_backward else parent.id if parent else None
        recorder.emit(call, entry.line and recorder.call_sites.at(*entry.line), recorder.step)

    def _ports(self, ports: list[tuple[str, int]]) -> list[Port[Known]]:
        return [(path, known, known.role, False) for path, index in ports if (known := self.known.get(index))]


def current_recorder() -> Recorder | None:
    """For code that runs inside a graph: that of the graph's own probe, or else of the active one."""
    running = Execution.current() or Execution.of_backward() or active_capture()
    return None if running is None else running.recorder
