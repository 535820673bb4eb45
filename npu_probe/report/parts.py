"""The report's data: a packed part for each step of each rank, written as soon as that step has been read."""

import base64
import gzip
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

from npu_probe.analysis.distance import Distances, scale
from npu_probe.analysis.elementwise import Measures
from npu_probe.analysis.judge.outcomes import Kind, Outcome
from npu_probe.analysis.pair.ports import Port
from npu_probe.analysis.pair.records import Pair
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.step_comparison import ComparedStep
from npu_probe.analysis.tables.rows import Details, ports_of, target_calls
from npu_probe.report.pictures import Picture, picture
from npu_probe.storage.lines import encode
from npu_probe.storage.records import Content, Record, Value

MOST_RECORDS = 300_000  # after these, only a step with the first culprits is added
MOST_PICTURES = 5_000  # after these, only culprits get theirs
_PICTURES_IN_BLOCK = 200
_STATES = ("unchecked", "equal", "measured", "within", "over", "nonfinite", "culprit")
_SHARED_TEXTS = ("module", "op", "kind", "phase", "source", "code", "flags", "arguments", "their_arguments")
# The page reads rows by these names.
_FIELDS = {
    "call": (
        *_SHARED_TEXTS,
        "name",
        "their_name",
        "state",
        "height",
        "allowed",
        "parent",
        "forward",
        "inputs",
        "outputs",
    ),
    "port": ("path", "role", "value"),
    "value": ("content", "name", "producer", "target", "reference", "basis", "error", "measures", "picture"),
    "statistics": ("dtype", "shape", "stride", "min", "max", "mean", "norm", "nan_count", "inf_count", "reason"),
    "measures": Measures._fields,
    "picture": Picture._fields,
}


class Call(NamedTuple):
    record: Record
    pair: Pair | None
    state: str
    height: float | None  # in the plot: the error, or with no reference the norm
    allowed: float | None = None


class Parts:
    """Observes a comparison, or is given the steps of one dump."""

    def __init__(self, file: BinaryIO) -> None:
        self.places: list[tuple[int, int]] = []  # the step and rank of each part
        self.short_of_pictures = False
        self._file = file
        self._records = self._pictures = 0
        self._block: list[Picture] = []
        self._diverged_in = math.inf

    @property
    def wants_more(self) -> bool:
        return self._records < MOST_RECORDS

    def add(self, step: int, rank: int, compared: ComparedStep) -> None:
        found = {each.name: each for each in compared.result.culprits if step <= self._diverged_in}
        if found:
            self._diverged_in = step
        if found or self.wants_more:
            calls = [_compared_call(*each, found.get(each[0].name)) for each in target_calls(compared)]
            self._write_part(step, rank, calls, compared.measured.distances)

    def add_alone(self, step: int, rank: int, records: Iterable[Record], origins: Collection[str]) -> None:
        self._write_part(step, rank, [_lone_call(record, record.name in origins) for record in records], Distances())

    def finish(self, culprits: Sequence[Culprit], compared: bool) -> None:
        self._write_block()
        marked = {(culprit.step, culprit.rank) for culprit in culprits}
        index = {
            "compared": compared,
            "states": _STATES,
            "fields": _FIELDS,
            "shared_texts": _SHARED_TEXTS,
            "parts": [f"step {step}, rank {rank}" + " ●" * ((step, rank) in marked) for step, rank in self.places],
            "culprits": [[self.number_of(culprit), culprit.name] for culprit in culprits],
        }
        write_index(self._file, index)

    def number_of(self, culprit: Culprit) -> int:
        """Merged ranks have one part for each step."""
        places = (culprit.step, culprit.rank), (culprit.step, 0)
        return next((self.places.index(place) for place in places if place in self.places), 0)

    def draw(self, value: Value, other: Value | None, urgent: bool) -> tuple[int, int] | None:
        """Returns the picture's block, and its place there."""
        if not value.content.saved:
            return None
        if self._pictures >= MOST_PICTURES and not urgent:
            self.short_of_pictures = True
            return None
        drawn = picture(value.content, other.content if other else None)
        if drawn is None:
            return None
        if len(self._block) == _PICTURES_IN_BLOCK:
            self._write_block()
        self._block.append(drawn)
        self._pictures += 1
        return divmod(self._pictures - 1, _PICTURES_IN_BLOCK)

    def _write_part(self, step: int, rank: int, calls: list[Call], distances: Distances) -> None:
        if calls:
            write_packed(self._file, f"part-{len(self.places)}", encode(_Part(calls, self, distances).data()))
            self.places.append((step, rank))
            self._records += len(calls)

    def _write_block(self) -> None:
        if self._block:
            write_packed(self._file, f"pictures-{(self._pictures - 1) // _PICTURES_IN_BLOCK}", encode(self._block))
            self._block = []


def write_index(file: BinaryIO, index: object) -> None:
    file.write(b'<script type="application/json" id="index">%s</script>\n' % encode(index).replace(b"<", b"\\u003c"))


def write_packed(file: BinaryIO, name: str, data: bytes) -> None:
    packed = base64.b64encode(gzip.compress(data, 5, mtime=0))
    file.write(b'<script type="application/gzip" id="%s">%s</script>\n' % (name.encode(), packed))


def _compared_call(record: Record, pair: Pair | None, outcome: Outcome, culprit: Culprit | None) -> Call:
    is_judged = outcome.kind is not Kind.UNCHECKED
    error, allowed = (outcome.error, outcome.allowed) if is_judged else (None, None)
    if culprit is not None:
        return Call(record, pair, "culprit", error or culprit.error, allowed)
    return Call(record, pair, outcome.kind.value, error, allowed)


def _lone_call(record: Record, is_origin: bool) -> Call:
    norm = max((scale(v.content.summary) for v in record.outputs if v.norm is not None), default=None)
    if any(value.nan_count or value.inf_count for value in record.outputs):
        return Call(record, None, "culprit" if is_origin else "nonfinite", math.inf)
    return Call(record, None, "culprit" if is_origin else "unchecked" if norm is None else "measured", norm)


class _Part:
    def __init__(self, calls: list[Call], parts: Parts, distances: Distances) -> None:
        self._calls, self._parts = calls, parts
        self._places: dict[str | None, int] = {call.record.name: at for at, call in enumerate(calls)}
        self._distances = Details(distances)
        self._texts: dict[str | None, int] = {}
        self._contents: dict[Content, int] = {}
        self._consumers: dict[Content, dict[int, None]] = defaultdict(dict)
        self._value_numbers: dict[tuple[Content, Content | None], int] = {}
        self._values: list[list[Any]] = []

    def data(self) -> dict[str, Any]:
        for call in self._calls:  # first, so that they get their pictures
            if call.state == "culprit":
                self._row(call)
        calls = [self._row(call) for call in self._calls]
        consumers = [sorted(self._consumers.get(content, ())) for content in self._contents]
        return {"calls": calls, "texts": list(self._texts), "values": self._values, "consumers": consumers}

    def _row(self, call: Call) -> list[Any]:
        record, partner = call.record, call.pair and call.pair.reference
        for value in record.inputs:
            self._consumers[value.content][self._places[record.name]] = None
        their_arguments = _arguments(partner) if partner and partner.line.arguments != record.line.arguments else None
        shared = (record.module, record.op, record.kind, record.phase, record.source or "", record.code)
        texts = (*shared, ", ".join(record.flags), _arguments(record), their_arguments)
        return [
            *(self._texts.setdefault(text, len(self._texts)) for text in texts),
            *(record.name, partner and partner.name, _STATES.index(call.state)),
            *(_number(call.height), _number(call.allowed)),
            *(self._places.get(each.name if each else None) for each in (record.parent, record.forward)),
            *(self._ports(call, ports) for ports in ports_of(record, call.pair)),
        ]

    def _ports(self, call: Call, ports: list[Port]) -> list[tuple[str, str, int]]:
        urgent = call.state == "culprit"
        return [(v.path, v.role, self._value(v, other, urgent)) for v, other in ports if v]

    def _value(self, value: Value, other: Value | None, urgent: bool) -> int:
        content = value.content
        key = content, other.content if other else None
        if key not in self._value_numbers:
            self._value_numbers[key] = len(self._values)
            basis, error, measures = self._distances.between(value, other)
            self._values.append(
                [
                    self._contents.setdefault(content, len(self._contents)),
                    *(
                        value.name,
                        self._places.get(content.producer_name),
                        _statistics(value),
                        other and _statistics(other),
                    ),
                    *(basis, _number(error), list(map(_number, measures)) if basis == "tensors" else None),
                    self._parts.draw(value, None if basis == "same bits" else other, urgent),
                ]
            )
        return self._value_numbers[key]


def _arguments(record: Record) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in record.arguments.items())


def _statistics(value: Value) -> list[Any]:
    line, summary = value.content.line, value.content.summary
    numbers = map(_number, (summary.min, summary.max, summary.mean, summary.norm))
    reason = value.reason or (line.status if summary.norm is None else None)
    shape, stride = str(list(line.shape)), str(list(line.stride))
    return [line.dtype, shape, stride, *numbers, summary.nan_count, summary.inf_count, reason]


def _number(number: Any) -> Any:
    """Seven digits pack better. What a JSON number cannot carry goes as text."""
    if isinstance(number, float):
        return float(f"{number:.7g}") if math.isfinite(number) else str(number).replace("inf", "Infinity")
    return str(number) if isinstance(number, int) and abs(number) > 2**53 else number
