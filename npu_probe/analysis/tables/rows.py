"""A compared step as rows: one for each input and output of each call."""

from collections.abc import Iterator
from typing import NamedTuple

from npu_probe.analysis.distance import Differences
from npu_probe.analysis.pairing import pair_values
from npu_probe.analysis.plan import ComparedStep
from npu_probe.analysis.tables.elementwise import ALL_EQUAL, Measures, estimated_cosine, measure
from npu_probe.storage.records import Content, Record, Value

Cell = str | int | float | None

_OF_CALL = ("step", "rank", "name", "module", "op", "phase", "side", "path", "role")
_OF_BOTH = ("dtype", "shape", "min", "max", "mean", "norm", "nan_count", "inf_count")
COLUMNS = (
    *_OF_CALL,
    *("call_result", "basis", "relative_l2", *Measures._fields),
    *(f"{side}_{name}" for name in _OF_BOTH for side in ("target", "reference")),
    *("reference_name", "source"),
)


class Apart(NamedTuple):
    """How far two values are apart, and what tells: "same bits", "tensors" or "estimated"."""

    basis: str | None = None
    error: float | None = None
    measures: Measures = Measures()


class Distances:
    """Measures each pair of values once, however many calls read it."""

    def __init__(self) -> None:
        self._differences = Differences()
        self._known: dict[tuple[Content, Content], Apart] = {}

    def between(self, target: Value | None, reference: Value | None) -> Apart:
        if target is None or reference is None:
            return Apart()
        key = target.content, reference.content
        if key not in self._known:
            self._known[key] = self._measure(*key)
        return self._known[key]

    def _measure(self, target: Content, reference: Content) -> Apart:
        difference = self._differences.between(target, reference)
        if difference is None:
            return Apart()
        if difference.identical:
            return Apart("same bits", 0.0, ALL_EQUAL)
        if difference.special == "shape":
            return Apart("other shape", difference.error)
        if (measures := measure(target, reference)) is not None:
            return Apart("tensors", difference.error, measures)
        return Apart("estimated", difference.error, Measures(estimated_cosine(target, reference, difference.absolute)))


def call_result(compared: ComparedStep, record: Record) -> str:
    """One of "equal", "within", "over" and "unchecked". A call over its allowance is a culprit or a consequence."""
    judgement = compared.result.judgements.get(record.name)
    if judgement is None:
        return "unchecked"
    return "equal" if not judgement.error else "within" if judgement.error <= judgement.allowed else "over"


def rows(compared: ComparedStep, culprits: set[str]) -> Iterator[list[Cell]]:
    """The target's calls in order, then those that only the reference has."""
    distances, paired = Distances(), set(compared.result.pairs.values())
    for mine, theirs in (*compared.pairs(), *((None, r) for r in compared.reference if r.name not in paired)):
        record = mine or theirs
        assert record is not None
        if mine is None or theirs is None:
            result = "only in target" if mine else "only in reference"
        else:
            result = call_result(compared, mine)
        result = "culprit" if mine and mine.name in culprits else result
        call: list[Cell] = [compared.step, compared.rank, record.name, record.module, record.op, record.phase]
        for side in ("input", "output"):
            for value, other in _both(*(getattr(each, f"{side}s", []) for each in (mine, theirs))):
                either, apart = value or other, distances.between(value, other)
                assert either is not None
                yield [
                    *(*call, side, either.path, either.role, result, apart.basis, apart.error, *apart.measures),
                    *(_fact(each, name) for name in _OF_BOTH for each in (value, other)),
                    *(theirs.name if theirs else None, record.source),
                ]


def _both(mine: list[Value], theirs: list[Value]) -> list[tuple[Value | None, Value | None]]:
    pairs = list(pair_values(mine, theirs))
    taken = {other for _, other in pairs}
    return [*pairs, *((None, other) for other in theirs if other not in taken)]


def _fact(value: Value | None, name: str) -> Cell:
    fact: Cell | tuple[int, ...] = getattr(value, name, None)
    return str(list(fact)) if isinstance(fact, tuple) else fact
