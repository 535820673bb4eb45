"""A compared step as rows: one for each input and output of each call."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from npu_probe.analysis.distance import Distances, Special
from npu_probe.analysis.elementwise import ALL_EQUAL, Measures, estimated_cosine, measure
from npu_probe.analysis.explain.coverage import call_outcome
from npu_probe.analysis.judge.outcomes import ONE_SIDED, Kind, Outcome
from npu_probe.analysis.pair.ports import Port
from npu_probe.analysis.pair.records import Pair
from npu_probe.analysis.step_comparison import ComparedStep
from npu_probe.storage.records import Content, Record, Value

Cell = str | int | float | None

_OF_CALL = ("step", "rank", "name", "module", "op", "phase", "side", "path", "role")
_OF_BOTH = ("dtype", "shape", "min", "max", "mean", "norm", "nan_count", "inf_count")
COLUMNS = (
    *_OF_CALL,
    *("call_result", "basis", "relative_l2", *Measures._fields),
    *(f"{side}_{name}" for name in _OF_BOTH for side in ("target", "reference")),
    *("reference_name", "source", "outcome", "allowed", "why"),
)


class Apart(NamedTuple):
    """How far two values are apart, and what tells: "same bits", "tensors" or "estimated"."""

    basis: str | None = None
    error: float | None = None
    measures: Measures = Measures()


class Details:
    """Measures each pair of values once, however many calls read it."""

    def __init__(self, distances: Distances) -> None:
        self._distances = distances
        self._known: dict[tuple[Content, Content], Apart] = {}

    def between(self, target: Value | None, reference: Value | None) -> Apart:
        if target is None or reference is None:
            return Apart()
        key = target.content, reference.content
        if key not in self._known:
            self._known[key] = self._measure(*key)
        return self._known[key]

    def _measure(self, target: Content, reference: Content) -> Apart:
        distance = self._distances.between(target, reference)
        if distance is None:
            return Apart()
        if distance.identical:
            return Apart("same bits", 0.0, ALL_EQUAL)
        if distance.special is Special.SHAPE:
            return Apart("other shape", distance.error)
        if (measures := measure(target, reference)) is not None:
            return Apart("tensors", distance.error, measures)
        return Apart("estimated", distance.error, Measures(estimated_cosine(target, reference, distance.absolute)))


def target_calls(compared: ComparedStep) -> Iterator[tuple[Record, Pair | None, Outcome]]:
    """The target's calls in order, each with its pair and its outcome."""
    target, pairs = compared.measured.target, compared.measured.pairing.pairs
    for record in sorted([*target.records, *target.set_aside], key=_order(target.originals)):
        pair = pairs.get(record)
        yield record, pair, ONE_SIDED if pair is None else call_outcome(pair, compared.judgement)


def _order(originals: list[Record]) -> Callable[[Record], int]:
    places = {record.name: place for place, record in enumerate(originals)}
    return lambda record: places.get(record.name, len(places))


def ports_of(record: Record, pair: Pair | None) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs of one of the target's calls."""
    if pair is None:
        return [(value, None) for value in record.inputs], [(value, None) for value in record.outputs]
    return pair.inputs, pair.outputs


def rows(step: int, rank: int, compared: ComparedStep, culprits: set[str]) -> Iterator[list[Cell]]:
    """The target's calls in order, then those that only the reference has."""
    details = Details(compared.measured.distances)

    def of_call(record: Record, partner: Record | None, result: str, *sides: list[Port]) -> Iterator[list[Cell]]:
        call: list[Cell] = [step, rank, record.name, record.module, record.op, record.phase]
        for side, ports in zip(("input", "output"), sides, strict=True):
            for value, other in ports:
                either, apart, outcome = (
                    value or other,
                    details.between(value, other),
                    compared.judgement.outcome(value, other),
                )
                assert either is not None
                yield [
                    *(*call, side, either.path, either.role, result, apart.basis, apart.error, *apart.measures),
                    *(_fact(each, name) for name in _OF_BOTH for each in (value, other)),
                    *(partner.name if partner else None, record.source, outcome.kind.value),
                    *(outcome.allowed if outcome.kind in (Kind.WITHIN, Kind.OVER) else None, outcome.why or None),
                ]

    for record, pair, outcome in target_calls(compared):
        result = "culprit" if record.name in culprits else outcome.kind.value if pair else "only in target"
        yield from of_call(record, pair.reference if pair else None, result, *ports_of(record, pair))
    paired = {pair.reference for pair in compared.measured.pairing.pairs.values()}
    for record in (*compared.measured.reference.records, *compared.measured.reference.set_aside):
        if record not in paired:
            sides: list[list[Port]] = [[(None, value) for value in side] for side in (record.inputs, record.outputs)]
            yield from of_call(record, record, "only in reference", *sides)


def _fact(value: Value | None, name: str) -> Cell:
    fact: Cell | tuple[int, ...] = getattr(value, name, None)
    return str(list(fact)) if isinstance(fact, tuple) else fact
