"""Narrows a finding to one call. A finding at a module's edge may stem from any operator of that module's own code."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from npu_probe.analysis import calls
from npu_probe.analysis.distance import Special
from npu_probe.analysis.explain.facts import Facts, allocation_of, has_nonfinite
from npu_probe.analysis.judge.outcomes import Finding
from npu_probe.numerics.dtypes import UNITS
from npu_probe.numerics.operators import allocates, is_built_in
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value


class Place(NamedTuple):
    """Where a finding arose."""

    record: Record  # the call to name
    region: list[Record]  # the target's operators that led to the value since anything last agreed, in order
    between_taps: list[Record]  # with a compiled run: those of them that are as suspect as `record`


def jumps(facts: Facts, op: Record, finding: Finding) -> bool:
    """Whether the operator has a partner with close inputs and a distant result."""
    pair, limit = facts.pairs.get(op), min(finding.distance.error, 1.0) / 4
    if pair is None or (not pair.certain and calls.is_transparent(op)):
        return False
    is_measured = all(a and b and facts.measured.distances.between(a.content, b.content) for a, b in pair.inputs)
    return (is_measured or pair.certain) and facts.error(pair.inputs) < limit < facts.error(pair.outputs) < math.inf


class Places:
    """Finds the places of one step's findings."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._pairs = facts, facts.pairs

    def of(self, finding: Finding) -> Place:
        region = self._region(finding)
        record = self._narrow(finding, region)
        return Place(record, region, self._between_taps(finding, record, region))

    def _region(self, finding: Finding) -> list[Record]:
        record = finding.record
        if not finding.at_input and record.kind == "op":
            return [record]
        if not finding.at_input and any(map(calls.is_described, (record, self._facts.partner(record)))):
            return []  # the other side's operators have no partners, which makes none of them suspect
        return self._behind([finding.values[0].content])

    def _behind(self, values: Iterable[Content]) -> list[Record]:
        """The operators that made these, back to what is settled. In backward, only gradients are followed."""
        found: dict[Record, None] = {}
        unvisited = [value.producer_name for value in values]
        while unvisited:
            record = self._facts.operators.get(unvisited.pop() or "")
            if record is not None and record not in found:
                found[record] = None
                followed = (v for v in record.inputs if v.role == "gradient" or record.phase != "backward")
                unvisited += [v.content.producer_name for v in followed if v.content not in self._settled]
        return sorted(found, key=lambda record: record.id)

    @functools.cached_property
    def _settled(self) -> set[Content | None]:
        """The values that passed, or have a finding of their own."""
        return self._facts.passed | {each.value.content for each in self._facts.judgement.findings if each.value}

    def _narrow(self, finding: Finding, region: list[Record]) -> Record:
        record, value = finding.record, finding.values[0]
        is_parents = finding.at_input and record.kind == "module" and value.role != "parameter"
        maker = record.parent if is_parents else record
        if maker is not None and maker.kind == "module" and not self._facts.measured.pairing.compiled:
            region = [op for op in region if self._is_own(op, maker)]
        if finding.distance.special is Special.NONFINITE:
            for op in region:
                if has_nonfinite(op.outputs) and not has_nonfinite(op.inputs):
                    return op
        is_loose = record.kind == "op" and record.parent is None
        if is_loose and (writer := self._unwritten(finding)) is not None:
            return writer
        if (writer := self._unseen_writer(value, region)) is not None:
            owner = record.parent if calls.is_view(record) else maker
            return writer if is_loose or not allocates(writer.op) else owner or record
        extra = [op for op in region if op not in self._pairs]
        suspects = (
            [op for op in region if jumps(self._facts, op, finding)]
            or [op for op in extra if any(UNITS.get(v.dtype, 0) > self._facts.unit for v in op.outputs)]
            or [op for op in extra if not calls.is_transparent(op)]
            or [op for op in extra if not allocates(op.op)]
        )
        if suspects:
            return suspects[0]
        if not finding.at_input or value.role in ("parameter", "buffer"):
            return record
        return self._before(finding) if is_loose else record.parent or record  # whose own code made the value

    def _before(self, finding: Finding) -> Record:
        """Without module records: the operator that made an input, or the last before one that the target lacks."""
        record, operators = finding.record, self._facts.operators
        mine, theirs = (calls.maker_of(value.content) for value in finding.values)
        if theirs is not None and theirs.call is not None and theirs.name in self._only_in_reference:
            scope = theirs.module, theirs.call, theirs.phase
            if own := [
                op for op in operators.values() if (op.module, op.call, op.phase) == scope and op.id < record.id
            ]:
                return own[-1]
        content = finding.values[0].content
        # It is another operand than the reference's, or a kernel that left no record has changed it since.
        was_made_right = content in self._facts.passed or (content.replaces or content) in self._facts.passed
        return operators.get(mine.name, record) if mine and not was_made_right else record

    @functools.cached_property
    def _only_in_reference(self) -> set[str]:
        paired = {pair.reference for pair in self._pairs.values()}
        return {record.name for record in self._facts.measured.reference.records if record not in paired}

    def _is_own(self, op: Record, module: Record) -> bool:
        outer = op.parent
        while outer is not None and outer is not module and outer not in self._pairs:
            outer = outer.parent
        return outer is module

    def _unwritten(self, finding: Finding) -> Record | None:
        """The last allocation of its form before it is read, if it is memory that nothing has written."""
        value, reader = finding.values[0], finding.record
        if value.status != fmt.UNINITIALISED:
            return None
        earlier = (op for op in reversed(self._facts.operators.values()) if op.id < reader.id and allocates(op.op))
        form = value.content.size, value.dtype
        return next((op for op in earlier if any((v.content.size, v.dtype) == form for v in op.outputs)), None)

    def _unseen_writer(self, value: Value, region: list[Record]) -> Record | None:
        """The allocation that a kernel filled behind the dispatcher's back, or an opaque operator that read it last."""
        facts = self._facts
        for content in (
            value.content,
            *(v.content for op in region for v in op.inputs if v.content not in facts.passed),
        ):
            if (allocation := allocation_of(content)) is not None and allocation.name in facts.operators:
                return facts.operators[allocation.name]
            reader = content.replaces and facts.last_reader(content.replaces)
            if reader and not is_built_in(reader.op):
                return reader
        return None

    def _between_taps(self, finding: Finding, record: Record, region: list[Record]) -> list[Record]:
        """With a compiled run, an operator without a partner is no more suspect than the others around it."""
        is_paired = record in self._pairs and self._pairs[record].certain and record.op != fmt.REGION
        if not self._facts.measured.pairing.compiled or record not in region or is_paired:
            return []
        if jumps(self._facts, record, finding) or finding.distance.special is Special.NONFINITE:
            return []
        return [op for op in region if op not in self._vouched_for and not calls.is_transparent(op)]

    @functools.cached_property
    def _vouched_for(self) -> set[Record]:
        return set(self._behind(content for content in self._facts.passed if content is not None))
