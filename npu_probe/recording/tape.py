"""What a graph capture would have written, held back for its replays."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from npu_probe.config import Config
from npu_probe.recording.call_sites import Source
from npu_probe.recording.context import Call, Frame
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals
from npu_probe.recording.values.measuring import Meter
from npu_probe.recording.values.memory import Geometry, Known, Memory, relation
from npu_probe.recording.values.readable import Readable
from npu_probe.recording.values.tracking import Place, Values
from npu_probe.storage.format import ValueLine
from npu_probe.storage.writer import Unfinished
from npu_probe.summary.transfer import Snapshot


class Weight(NamedTuple):
    """A parameter, or a part of one, as a graph finds it when it starts."""

    known: Known  # as the captured calls refer to it
    parameter: torch.Tensor
    geometry: Geometry
    choice: Choice


class TapeValues(Values):
    """Starts with no values, so that static inputs are measured inside the graph.

    Parameters are left to be measured before each replay. An engine captures a graph for each batch size, and a
    device has room for only so many tasks.
    """

    def __init__(self, meter: Meter, eager: Values, sees_writes: bool) -> None:
        super().__init__(meter, sees_writes)
        self.arrivals.may_poll = False
        self._eager = eager
        # The eager side's entries, which stay valid when only graphs still use a storage's memory.
        self.places: dict[int, tuple[Memory, Geometry]] = {}  # by the value's id
        self.survivors: list[tuple[Memory, Memory, int]] = []  # our entry, the eager one, and the size
        self.writes: dict[Memory, list[tuple[Geometry, bool]]] = {}  # and whether all of it was written
        self.weights: list[Weight] = []
        self.changed_constants: list[Memory] = []  # the eager entries. A replay changes them, but not their versions
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}  # of constants at first sight, by their `id`
        self._parameters: dict[Memory, dict[Geometry, torch.Tensor]] = {}

    def note_versions(self, constants: Iterable[torch.Tensor]) -> None:
        """At L0, only these show that the graph writes to a parameter or buffer."""
        for tensor in constants:
            self._versions.setdefault(id(tensor), (tensor, internals.version(tensor)))

    def _has_changed(self, constant: torch.Tensor) -> bool:
        return self._versions[id(constant)][1] != internals.version(constant)

    def finish(self) -> None:
        self.arrivals.end_step()
        places = [self._eager._place(tensor) for tensor, _ in self._versions.values() if self._has_changed(tensor)]
        self.changed_constants = [place.memory for place in places if isinstance(place, Place)]
        self._versions.clear()
        self._parameters.clear()
        self.survivors = [(ours, self._eager.memories.of(s), s.nbytes()) for s, ours in self.memories.alive()]

    def _place(self, tensor: torch.Tensor) -> Place | Readable:
        place = super()._place(tensor)
        if isinstance(place, Place) and place.tensor is tensor and isinstance(tensor, torch.nn.Parameter):
            self._parameters.setdefault(place.memory, {}).setdefault(place.geometry, tensor)
            self.note_versions([tensor])
        return place

    def _measure(self, place: Place, known: Known, choice: Choice) -> Known:
        parameter = None if known.line.producer is not None or place.tensor.is_cpu else self._unwritten_owner(place)
        if parameter is None:
            return super()._measure(place, known, choice)
        known.measured, known.saved = True, choice.save
        self.weights.append(Weight(known, parameter, place.geometry, choice))
        place.memory.values[place.geometry] = known
        return known

    def _unwritten_owner(self, place: Place) -> torch.Tensor | None:
        """The parameter that the place lies in, unless the graph has written to it."""
        seen = {} if place.memory in self.writes else self._parameters.get(place.memory, {})
        for geometry, parameter in seen.items():
            if geometry[3] is place.geometry[3] and relation(place.geometry, geometry) != "outside":
                return None if self._has_changed(parameter) else parameter
        return None

    def _new(self, place: Place, role: str, producer: int | None) -> Known:
        memory, outside = place.memory, self._eager.memories.of(place.tensor.untyped_storage())
        if memory.role is None:
            memory.role, memory.names = outside.role, dict(outside.names)
        known = super()._new(place, role, producer)
        self.places[known.id] = outside, place.geometry
        return known

    def _overwrite(self, place: Place, whole: bool) -> None:
        super()._overwrite(place, whole)
        self.writes.setdefault(place.memory, []).append((place.geometry, whole))


class Tape:
    """Takes the writer's place during a capture. It never waits."""

    def __init__(
        self, config: Config, eager: Values, frame: Frame | None, note: Callable[[str, bool], None], records: bool
    ) -> None:
        """`eager` holds the values outside the graph, and `frame` is the module call around the capture."""
        self.records = records  # otherwise it only keeps the recorder from touching the device
        meter = Meter(config, self, eager.meter.note, eager.meter.next_id)
        self.values = TapeValues(meter, eager, sees_writes=config.level != "L0")
        self.lines: list[Unfinished] = []  # they own the device buffers that each replay fills
        self.calls: list[tuple[Call, Source | None]] = []
        self.roots: list[str] = []  # the path of each root call
        self.call_counts: Counter[tuple[str, bool]] = Counter()
        self.replays = 0
        self.updates = False  # it holds an optimizer's step
        self.outer_paths: set[str] = set()  # of the module calls around the capture
        while frame is not None:
            self.outer_paths.add(frame.path)
            frame = frame.outer
        self._thread = threading.get_ident()
        self._note = note

    def put(self, item: ValueLine | Unfinished) -> None:
        self.lines.append(item if isinstance(item, Unfinished) else Unfinished(item, None, None))

    def take_snapshot(self, size: int, make: Callable[[], Snapshot]) -> Snapshot:
        return make()

    def is_captured(self) -> bool:
        """Whether this thread's work goes into the graph. On a device, backward has a thread of its own."""
        return threading.get_ident() == self._thread or internals.current_node() is not None

    def add(self, call: Call, source: Source | None) -> None:
        if self.is_captured():
            self.calls.append((call, source))
        else:
            self._note("Calls that other threads made during the capture of a device graph have no records.", True)
