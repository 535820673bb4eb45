"""The report's data: a packed part for each step of each rank, written as soon as that step has been read."""

from collections.abc import Collection, Sequence
from typing import Any, BinaryIO, NamedTuple

from npu_probe.analysis.distance import Distances
from npu_probe.analysis.elementwise import Measures
from npu_probe.analysis.explain.dataflow import Dataflow
from npu_probe.analysis.explain.differences import Differences, differences, nonfinite
from npu_probe.analysis.explain.where import locate, rounding_level, tensor_name
from npu_probe.analysis.pair.ports import Port
from npu_probe.analysis.result import Comparison, Culprit
from npu_probe.analysis.step_comparison import ComparedStep
from npu_probe.analysis.tables.rows import Apart, Details, ports_of
from npu_probe.analysis.verdict import ranges_text
from npu_probe.report import labels, pictures
from npu_probe.report.alignment import Alignment, Table
from npu_probe.report.labels import STATES, Call, Label
from npu_probe.report.packing import CELLS, number, write_index, write_packed
from npu_probe.report.token_map import token_map
from npu_probe.storage.lines import encode
from npu_probe.storage.records import Content, Record, Value

MOST_RECORDS = 300_000  # after these, only a step with the first culprits is added
MOST_PICTURES = 5_000  # after these, only culprits get theirs
MOST_CELLS = 10_000_000  # likewise, of the values' maps; and as many again of the maps of tokens
_PICTURES_IN_BLOCK = 200
_STATE_NUMBERS = {state: at for at, state in enumerate(STATES)}
_SHARED_TEXTS = ("module", "op", "kind", "phase", "source", "code", "flags", "arguments", "their_arguments", "why")


class Link(NamedTuple):
    """Where a link in the banner leads."""

    step: int
    rank: int
    name: str


class Picture(NamedTuple):
    """What is drawn of one value."""

    histogram: pictures.Histogram | None
    maps: pictures.Maps | None
    where: str | None


# The page reads rows by these names.
_FIELDS = {
    "call": (
        *_SHARED_TEXTS,
        *("name", "their_name", "state", "height", "allowed", "parent", "forward", "inputs", "outputs", "finding"),
    ),
    "finding": ("cause", "detail", "call", "port"),  # the last two are of the value that its ranges are in
    "port": ("path", "role", "value"),
    "value": ("content", "name", "target", "reference", "state", "why", "basis", "error", "measures", "picture"),
    "statistics": ("dtype", "shape", "stride", "min", "max", "mean", "norm", "nan_count", "inf_count", "reason"),
    "measures": Measures._fields,
    "picture": Picture._fields,
    "histogram": pictures.Histogram._fields,
    "maps": pictures.Maps._fields,
    "face": pictures.Face._fields,
    "table": Table._fields,
}


class Parts:
    """Observes a comparison, or is given the steps of one dump."""

    def __init__(self, file: BinaryIO) -> None:
        self.places: list[tuple[int, int]] = []  # the step and rank of each part
        self.short_of_pictures = False
        self._file = file
        self._records = self._pictures = self._cells = self._token_cells = 0
        self._block: list[Picture] = []
        self._diverged_in: int | None = None
        self._unjudged: list[int] = []  # numbers of parts, as in the next three
        self._with_tokens: list[int] = []
        self._findings: dict[Link, tuple[int, str]] = {}  # the part, and the call's name there
        self._worst: dict[tuple[str, str], tuple[float, int, str]] = {}  # by module and phase: added error, part, call
        self._alignment = Alignment()

    @property
    def wants_more(self) -> bool:
        return self._records < MOST_RECORDS

    def add(self, step: int, rank: int, compared: ComparedStep) -> None:
        result = compared.result
        is_first = self._diverged_in in (None, step)
        is_judged = is_first or bool(result.follower)
        if result.culprits and is_first:
            self._diverged_in = step
        if is_judged:
            self._alignment.add(step, compared)
        known = {link.name for link in self._findings}
        is_new = is_judged and any(is_first or each.name not in known for each in result.culprits)
        if not (is_new or self.wants_more) or not (calls := labels.compared_calls(compared, is_judged)):
            return
        if is_judged:
            names = {call.record.name: call.name for call in calls if call.finding}
            for each in result.culprits:
                self._findings.setdefault(
                    Link(each.step, each.rank, each.name), (len(self.places), names.get(each.name, each.name))
                )
            self._note_worst(calls, result.added)
        else:
            self._unjudged.append(len(self.places))
        if is_new or self._token_cells < MOST_CELLS:
            self._write_tokens(token_map(compared, calls))
        self._write_part(step, rank, _Part(calls, self, compared, is_judged))

    def add_alone(
        self, step: int, rank: int, records: Sequence[Record], intended: Collection[str], origins: Sequence[Culprit]
    ) -> None:
        if records:
            self._write_part(step, rank, _Part(labels.lone_calls(records, intended, origins), self))

    def finish(
        self,
        culprits: Sequence[Culprit],
        path: Sequence[Link] = (),
        result: Comparison | None = None,
        is_merged: bool = False,
    ) -> None:
        """The banner's links are those of the culprits, and then those of the `path` of a NaN."""
        self._write_block()
        links = [*(Link(each.step, each.rank, each.name) for each in culprits), *path]
        views = {"ranking": self._ranking(result), "alignment": self._alignment.tables(result)} if result else {}
        for name, rows in views.items():
            write_packed(self._file, name, encode(rows))
        index = {
            "compared": result is not None,
            "followed": result is not None and result.followed,
            "merged": is_merged,
            "states": list(STATES.items()),
            "fields": _FIELDS,
            "shared_texts": _SHARED_TEXTS,
            "cells": CELLS,
            "parts": self.places,
            "unjudged": self._unjudged,
            "with_tokens": self._with_tokens,
            "views": ["calls", *["tokens"] * bool(self._with_tokens), *(name for name, rows in views.items() if rows)],
            "links": list(map(self._resolve, links)),
            "culprits": len(culprits),
        }
        write_index(self._file, index)

    def may_draw(self, is_urgent: bool) -> bool:
        has_room = is_urgent or (self._pictures < MOST_PICTURES and self._cells < MOST_CELLS)
        self.short_of_pictures |= not has_room
        return has_room

    def keep(self, picture: Picture) -> tuple[int, int]:
        """Returns the picture's block, and its place there."""
        if len(self._block) == _PICTURES_IN_BLOCK:
            self._write_block()
        self._block.append(picture)
        self._pictures += 1
        self._cells += sum(len(face.cells) for face in picture.maps.faces) if picture.maps else 0
        return divmod(self._pictures - 1, _PICTURES_IN_BLOCK)

    def _resolve(self, link: Link) -> tuple[int, str]:
        """A part can hold other steps and ranks than its own, where alignment has merged them."""
        own = self.places.index(link[:2]) if link[:2] in self.places else 0
        return self._findings.get(link, (own, link.name))

    def _note_worst(self, calls: list[Call], added: dict[tuple[str, str], float]) -> None:
        edges = sorted((call for call in calls if call.record.kind == "module"), key=lambda call: call.height or 0)
        for key, name in {(call.record.module, call.record.phase): call.name for call in edges}.items():
            if added.get(key, 0.0) > self._worst.get(key, (0.0,))[0]:
                self._worst[key] = added[key], len(self.places), name

    def _ranking(self, result: Comparison) -> list[Any]:
        """Rows of module, phase, error, SQNR, cause, and the part and name of the call."""
        return [
            [*(number(each) for each in row.values()), self._worst.get((row["module"], row["phase"]), (None,))[1:]]
            for row in result.rows()
        ]

    def _write_tokens(self, tokens: dict[str, Any] | None) -> None:
        if tokens is not None:
            write_packed(self._file, f"tokens-{len(self.places)}", encode(tokens))
            self._with_tokens.append(len(self.places))
            self._token_cells += len(tokens["rows"]) * len(tokens["columns"])

    def _write_part(self, step: int, rank: int, part: "_Part") -> None:
        data = part.data()
        write_packed(self._file, f"part-{len(self.places)}", encode(data))
        self.places.append((step, rank))
        self._records += len(data["calls"])

    def _write_block(self) -> None:
        if self._block:
            write_packed(self._file, f"pictures-{(self._pictures - 1) // _PICTURES_IN_BLOCK}", encode(self._block))
            self._block = []


class _Part:
    """The rows of one part. Calls, values and texts refer to each other by their places."""

    def __init__(
        self, calls: list[Call], parts: Parts, compared: ComparedStep | None = None, is_judged: bool = False
    ) -> None:
        self._calls, self._parts, self._compared, self._is_judged = calls, parts, compared, is_judged
        self._places: dict[str | None, int] = {call.record.name: at for at, call in enumerate(calls)}
        self._places |= {
            call.record.name: at for at, call in enumerate(calls) if call.finding
        }  # of a fused call's parts
        self._details = Details(compared.measured.distances if compared else Distances())
        self._texts: dict[str | None, int] = {}
        self._contents: dict[Content, int] = {}
        self._value_numbers: dict[tuple[Content, Content | None], int] = {}
        self._values: list[list[Any]] = []

    def data(self) -> dict[str, Any]:
        for call in self._calls:  # first, so that they get their pictures
            if call.finding is not None:
                self._witness(call.finding)
                self._row(call)
        calls, records = [self._row(call) for call in self._calls], [call.record for call in self._calls]
        flow, places = Dataflow(records), {record: at for at, record in enumerate(records)}
        links = [
            [[places[record] for record in side] for side in (flow.makers(content), flow.readers(content))]
            for content in self._contents
        ]
        texts, stretches = list(self._texts), labels.stretches(records)
        return {"calls": calls, "texts": texts, "values": self._values, "links": links, "stretches": stretches}

    def _row(self, call: Call) -> list[Any]:
        record, partner, found = call.record, call.pair and call.pair.reference, call.finding
        their_arguments = _arguments(partner) if partner and partner.line.arguments != record.line.arguments else None
        shared = (record.module, record.op, record.kind, record.phase, record.source or "", record.code)
        texts = (*shared, ", ".join(record.flags), _arguments(record), their_arguments, call.label.why)
        return [
            *(self._text(text) for text in texts),
            *(call.name, partner and partner.name, _STATE_NUMBERS[call.label.state]),
            *(number(call.height), number(call.label.allowed)),
            *(self._places.get(each.name if each else None) for each in (record.parent, record.forward)),
            *(self._ports(call, ports) for ports in ports_of(record, call.pair)),
            found and [found.cause, found.detail, *self._witness(found)],
        ]

    def _witness(self, found: Culprit) -> tuple[int | None, tuple[str, str, int] | None]:
        """The call and the value that the ranges are of. A result and an input may have one path."""
        if (at := self._places.get(found.tensor_call)) is None:
            return None, None
        call = self._calls[at]
        inputs, outputs = ports_of(call.record, call.pair)
        is_given = found.cause in ("input", "weight")
        for value, other in (*inputs, *outputs) if is_given else (*outputs, *inputs):
            if value and tensor_name(value) == found.tensor:
                return at, (value.path, value.role, self._value(call, value, other, found))
        return None, None

    def _text(self, text: str | None) -> int:
        return self._texts.setdefault(text, len(self._texts))

    def _ports(self, call: Call, ports: list[Port]) -> list[tuple[str, str, int]]:
        return [(v.path, v.role, self._value(call, v, other)) for v, other in ports if v]

    def _value(self, call: Call, value: Value, other: Value | None, placed: Culprit | None = None) -> int:
        """`placed` is the finding whose ranges are of this value."""
        key = value.content, other.content if other else None
        if key not in self._value_numbers:
            self._value_numbers[key] = len(self._values)
            apart = self._details.between(value, other)
            label = self._compared and labels.value_label(self._compared, value, other, self._is_judged)
            is_shown = label is not None and (label.state != "unjudged" or apart.error)  # else it would read as a pass
            self._values.append(
                [
                    self._contents.setdefault(value.content, len(self._contents)),
                    *(value.name, _statistics(value), other and _statistics(other)),
                    *((_STATE_NUMBERS[label.state], self._text(label.why)) if label else (None, None)),
                    *((apart.basis, number(apart.error)) if is_shown else (None, None)),
                    list(map(number, apart.measures)) if apart.basis == "tensors" else None,
                    self._picture(call, value, other if apart.basis != "same bits" else None, label, apart, placed),
                ]
            )
        return self._value_numbers[key]

    def _picture(
        self, call: Call, value: Value, other: Value | None, label: Label | None, apart: Apart, placed: Culprit | None
    ) -> tuple[int, int] | None:
        content = value.content
        has_rows = other is not None and (
            content.rows or (self._compared and self._compared.measured.target.token_count)
        )
        if not (content.saved or has_rows or placed) or not self._parts.may_draw(bool(placed or call.finding)):
            return None
        differing, level = self._differences(call, value, other, label)
        maps = differing and pictures.maps(differing, level)
        where = placed.where if placed else None
        if differing and maps and not where and (apart.error is None or apart.error > level):
            where = locate(differing, level)
        histogram = pictures.histogram(content, other.content if other else None)
        return (
            self._parts.keep(Picture(histogram, maps, ranges_text(where) if where else None))
            if histogram or maps
            else None
        )

    def _differences(
        self, call: Call, value: Value, other: Value | None, label: Label | None
    ) -> tuple[Differences | None, float]:
        """With the relative error that the map leaves blank. Behind a culprit that is still the culprit's own band."""
        if self._compared is None or label is None:
            is_odd = value.nan_count or (value.inf_count and call.label.state in ("inf", "nan"))
            return nonfinite(value.content) if is_odd or (value.inf_count and call.finding) else None, 0.0
        if other is None:
            return None, 0.0
        measured, judgement = self._compared.measured, self._compared.judgement
        level = rounding_level(measured, value, label.allowed or 0.0)
        for first in judgement.findings[:1]:
            culprits = rounding_level(measured, value, first.allowed, first.input_error)
            level = min(level, culprits) if label.allowed else culprits
        return differences(measured, judgement, value.content, other.content, call.record.root), level


def _arguments(record: Record) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in record.arguments.items())


def _statistics(value: Value) -> list[Any]:
    line, summary = value.content.line, value.content.summary
    numbers = map(number, (summary.min, summary.max, summary.mean, summary.norm))
    reason = value.reason or (line.status if summary.norm is None else None)
    shape, stride = str(list(line.shape)), str(list(line.stride))
    return [line.dtype, shape, stride, *numbers, summary.nan_count, summary.inf_count, reason]
