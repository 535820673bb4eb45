"""What the explanation of a step's findings looks up again and again."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from npu_probe.analysis.explain.dataflow import Dataflow
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.outcomes import Judgement
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.pair.ports import Port
from npu_probe.numerics.operators import allocates
from npu_probe.storage.records import Content, Record, Value


class Facts:
    """A judged step, with indexes into it that are built on first use. `past` is what earlier steps have left."""

    def __init__(self, measured: Measured, judgement: Judgement, past: Drift) -> None:
        self.measured, self.judgement, self.past = measured, judgement, past
        self.pairs, self.unit = measured.pairing.pairs, measured.precision.unit

    @functools.cached_property
    def operators(self) -> dict[str, Record]:
        """The target's, by name."""
        return {record.name: record for record in self.measured.target.records if record.kind == "op"}

    @functools.cached_property
    def passed(self) -> set[Content | None]:
        """The target's values that agree with the reference's."""
        return {mine for (mine, theirs), outcome in self.judgement.outcomes.items() if theirs and outcome.passed}

    @functools.cached_property
    def dataflow(self) -> Dataflow:
        """The target's."""
        return Dataflow(self.measured.target.records)

    @functools.cached_property
    def _readers(self) -> dict[Content, Record]:
        return {value.content: op for op in self.operators.values() for value in op.inputs}

    @functools.cached_property
    def _inside(self) -> dict[Record | None, list[Record]]:
        inside = defaultdict(list)
        for op in self.operators.values():
            inside[op.parent].append(op)
        return inside

    def last_reader(self, content: Content) -> Record | None:
        return self._readers.get(content)

    def own_operators(self, module: Record) -> list[Record]:
        return self._inside.get(module, [])

    def partner(self, record: Record) -> Record:
        """The reference's call, or the record itself if it has none."""
        return self.pairs[record].reference if record in self.pairs else record

    def error(self, ports: Iterable[Port]) -> float:
        """The largest that was measured among these."""
        found = (self.measured.distances.between(a.content, b.content) for a, b in ports if a and b)
        return max((distance.error for distance in found if distance), default=0.0)


def allocation_of(content: Content) -> Record | None:
    """The call of `empty` whose memory holds it, if no recorded operator wrote it there."""
    maker = (content.replaces or content).producer
    return maker if maker is not None and maker.kind == "op" and allocates(maker.op) else None


def has_nonfinite(values: Iterable[Value]) -> bool:
    return any(value.nan_count or value.inf_count for value in values)


def reads_gradients(record: Record) -> bool:
    """Whether an operator outside the modules works on parameters' gradients, as clipping does."""
    unvisited, seen = [record], {record}
    while unvisited and record.phase == "forward":
        for value in unvisited.pop().inputs:
            if value.role == "gradient":
                return True
            if (maker := value.content.producer) is not None and maker.call is None and maker not in seen:
                seen.add(maker)
                unvisited.append(maker)
    return False
