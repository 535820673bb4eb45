"""Turns a tape into the records of one replay."""

import copy

from msgspec.structs import astuple, replace

from npu_probe.recording.call_sites import Source
from npu_probe.recording.context import Call
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.tape import Tape, Weight
from npu_probe.recording.values.memory import Known, geometry_of
from npu_probe.storage import format as fmt
from npu_probe.storage.format import Port, ValueLine
from npu_probe.storage.writer import Unfinished
from npu_probe.summary.transfer import copy_out

REPLAYED = "replayed"
_MOVED = "a parameter was given other memory after its graph was captured, and the graph still reads the old"


class Replay:
    """One launch of a graph. Make it right before the launch, and call `record` right after, on the same stream."""

    def __init__(self, recorder: Recorder, tape: Tape, call_ids: dict[int | None, int], first_root: int | None) -> None:
        """`call_ids` gives each captured call's id in its latest replay. `first_root` is None inside another call."""
        self._recorder = recorder
        self._tape = tape
        self._call_ids = call_ids
        self._first_root = first_root
        self._wanted = [(call, source) for call, source in tape.calls if recorder.wants(call.phase, self._token(call))]
        self._values: dict[int | None, Known] = {}
        for weight in tape.values.weights if self._wanted else ():
            self._values[weight.known.id] = self._read(weight)

    def _read(self, weight: Weight) -> Known:
        """As an eager call would, so that a parameter is measured once a step however many graphs use it."""
        captured, tensor, geometry, choice = weight
        values = self._recorder.values
        if values.memories.of(tensor.untyped_storage()) is not self._tape.values.places[captured.id][0]:
            return values.meter.unmeasured(self._stand_in_for(captured), fmt.SKIPPED, _MOVED, aloud=True)
        if geometry != geometry_of(tensor):
            offset, shape, stride, _ = geometry
            with internals.unobserved():
                tensor = tensor.as_strided(shape, stride, offset)
        if captured.line.name is not None:
            values.name_constant(tensor, captured.role, captured.line.name)
        return values.read(tensor, captured.role, choice)

    def record(self) -> list[tuple[Call, Source | None]]:
        """Queues the values. Returns the wanted calls."""
        recorder, tape, wanted = self._recorder, self._tape, self._wanted
        self._call_ids.update((id, recorder.next_id()) for id in sorted(call.id for call, _ in tape.calls))
        if wanted:
            with internals.unobserved():
                self._queue_values()
        self._update_memories()
        calls = [(self._call(call), source) for call, source in wanted]
        recorder.call_counts.update(tape.call_counts)
        return calls

    def _token(self, call: Call) -> int | None:
        return self._recorder.root if self._first_root is None else self._first_root + (call.root or 0)

    def _queue_values(self) -> None:
        writer, lines = self._recorder.writer, self._tape.lines
        summaries = iter(copy_out([item.summary for item in lines if item.summary is not None]))
        for captured, pending, kept in map(astuple, lines):
            known = self._values[captured.id] = self._value(captured)
            known.measured, known.saved = pending is not None or captured.summary is not None, kept is not None
            if pending is None and kept is None:
                writer.put(known.line)
            else:
                snapshot = None if kept is None else writer.take_snapshot(kept.nbytes, kept.copy_out)
                writer.put(Unfinished(known.line, None if pending is None else next(summaries), snapshot))

    def _value(self, captured: ValueLine) -> Known:
        base, previous = self._values.get(captured.base), self._values.get(captured.previous)
        line = replace(
            captured,
            id=self._recorder.values.meter.next_id(),
            producer=self._call_ids.get(captured.producer),
            base=None if base is None else base.id,
            previous=None if previous is None else previous.id,
            rows_of=self._id_of(captured.rows_of),
            logits_of=self._id_of(captured.logits_of),
        )
        known = Known(line, "activation")
        known.base = base
        if captured.producer is None and base is None and previous is None and not captured.carried:
            self._link_input(known, captured.id)
        elif previous is not None and previous.line.status == fmt.UNVERIFIED and line.status == fmt.MEASURED:
            line.status = fmt.UNVERIFIED
        return known

    def _id_of(self, captured_id: int | None) -> int | None:
        return self._values[captured_id].id if captured_id in self._values else None

    def _link_input(self, known: Known, captured_id: int) -> None:
        """Joins what the graph found in memory to the call that has put it there since, eager or replayed."""
        place = self._tape.values.places.get(captured_id)
        if place is None:
            return
        line, memory = known.line, self._recorder.values.memories.refreshed(place[0])
        before = memory.values.get(place[1])
        if before is not None and known.line.status == fmt.MEASURED:
            line.previous = before.id
            if before.base is not None and not before.measured:
                known.base, line.base = before.base, before.base.id
        else:
            line.producer = memory.writer
        line.carried = memory.written_before and line.producer is None
        if line.status == fmt.MEASURED and memory.unwritten is not None and not memory.unwritten.covers(place[1]):
            line.status = fmt.UNVERIFIED

    def _update_memories(self) -> None:
        """Tells the eager side what the graph has left in the tensors that outlive it."""
        values = self._tape.values
        for changed in values.changed_constants:
            for each in changed.values.values():
                each.version = -1  # so it is measured again
        for inside, outside, size in values.survivors:
            memory = self._recorder.values.memories.refreshed(outside)
            if inside.writer is not None or inside.written_before:
                memory.values = {}
                memory.writer = self._call_ids.get(inside.writer)
                memory.written_before |= inside.written_before
                for geometry, whole in values.writes.get(inside, ()):
                    memory.overwrite(geometry, size, whole)
            if inside.unwritten is not None:
                memory.unwritten = copy.deepcopy(inside.unwritten)
            for geometry, captured in inside.values.items():
                known = self._values.get(captured.id)
                # With no version, a constant is measured again at its next eager use. Its views would be trusted.
                if known is not None and (inside.role is None or known.base is None):
                    known.role = captured.role
                    memory.values[geometry] = known

    def _call(self, captured: Call) -> Call:
        recorder, thread = self._recorder, self._recorder.thread()
        call = replace(
            captured,
            id=self._call_ids[captured.id],
            inputs=self._ports(captured.inputs),
            outputs=self._ports(captured.outputs),
            parent=self._call_ids.get(captured.parent),
            forward=self._call_ids.get(captured.forward),
            root=self._token(captured),
            thread=thread.number,
            flags=(*captured.flags, REPLAYED),
        )
        if call.collective is not None:  # the backend counts it once, at the capture
            call.collective = replace(call.collective, group=f"replay{self._tape.replays}:{call.collective.group}")
        frame = thread.frame
        if captured.call is not None and captured.module not in self._tape.outer_paths:
            key = captured.module, "recomputed" in captured.flags
            counted = key in self._tape.call_counts  # or its forward call is in another graph, replayed before
            call.call = max(0, captured.call + recorder.call_counts[key] - (0 if counted else 1))
        elif frame is not None:
            call.module, call.call = frame.path, frame.call
        if call.parent is None and frame is not None and (parent := frame.nearest_recorded()) is not None:
            call.parent = parent.id
        return call

    def _ports(self, ports: list[Port[Known]]) -> list[Port[Known]]:
        return [(path, self._port_value(known), role, wrote) for path, known, role, wrote in ports]

    def _port_value(self, captured: Known) -> Known:
        known = self._values.get(captured.id)
        if known is not None:
            return known
        reason = "their call began before the capture of its device graph"
        return self._recorder.values.meter.unmeasured(self._stand_in_for(captured), fmt.SKIPPED, reason)

    def _stand_in_for(self, captured: Known) -> Known:
        line, id = captured.line, self._recorder.values.meter.next_id()
        return Known(ValueLine(id, line.shape, line.dtype, line.device, name=line.name), captured.role)
