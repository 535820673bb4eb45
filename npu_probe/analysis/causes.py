"""Turns a finding into a culprit: narrows it to one call, and names the cause where the dumps show it."""

import functools
import itertools
import math
from collections.abc import Iterable

from npu_probe.analysis.align.stages import is_described
from npu_probe.analysis.allowance import is_given
from npu_probe.analysis.blame import Blame
from npu_probe.analysis.distance import Differences
from npu_probe.analysis.flow import Finding
from npu_probe.analysis.op_kinds import is_transparent
from npu_probe.analysis.pairing import Pairing, pair_values
from npu_probe.analysis.patterns import constant_factor, is_reordered
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.settings import differing_settings
from npu_probe.numerics.dtypes import UNITS
from npu_probe.numerics.nonfinite import counts as counts_of
from npu_probe.storage.format import DEFERRED, REGION, SKIPPED
from npu_probe.storage.geometry import is_row_major
from npu_probe.storage.records import Content, Record, Value
from npu_probe.summary.model import has_only_statistics

Cause = tuple[str, str]  # a stable code, and a sentence


class Explainer:
    def __init__(self, pairing: Pairing, differences: Differences, blame: Blame, dtypes: tuple[str, str]) -> None:
        self._pairing = pairing
        self._differences = differences
        self._blame = blame
        self._unit = max(UNITS[dtype] for dtype in dtypes)

    def explain(self, finding: Finding) -> Culprit:
        if finding.detail is not None:
            return _culprit(finding, finding.record, finding.record.module, (finding.cause or "result", finding.detail))
        region = [] if self._is_kernel_stage(finding.record) and not finding.at_input else self._region(finding)
        record = self._narrow(finding, region)
        cause, detail = self._cause(finding, record, region)
        unseen = (v for v in record.inputs if v.status == SKIPPED and v.producer) if is_described(record) else ()
        for value in unseen:
            cause, detail = "region", f"Its result differs. Its input `{value.path}` was not seen ({value.reason}), "
            detail += f"so the fault lies here or in {value.producer}. Give that result a buffer of its own."
        module = record.module
        if suspects := self._between_taps(finding, record, region):
            module = _common_module(suspects)
            record = next((op for op in reversed(suspects) if op.module == module), record)
            vague = cause in ("operators", "computation") or (cause == "argument" and record.op == REGION)
            if vague and (len(suspects) > 1 or record.op == REGION):
                cause, detail = "region", _describe_region(suspects)
        if record.kind == "module" and finding.value.written and record.phase == "backward":
            module = finding.value.path.removesuffix(".grad").rpartition(".")[0]
        return _culprit(finding, record, module, (cause, detail))

    def _is_kernel_stage(self, record: Record) -> bool:
        """On either side. The other side's operators then have no partners, which makes none of them suspect."""
        return is_described(record) or is_described(self._pairing.sure.get(record, record))

    def _region(self, finding: Finding) -> list[Record]:
        """The target's operators that led to the value since anything was last compared, in order."""
        if not finding.at_input and finding.record.kind == "op":
            return [finding.record]
        return self._unjudged_behind([finding.value.content])

    def _between_taps(self, finding: Finding, record: Record, region: list[Record]) -> list[Record]:
        """With a compiled run, an operator without a partner is no more suspect than the others around it."""
        if not self._pairing.compiled or record not in region or (record in self._pairing.sure and record.op != REGION):
            return []
        if self._jumps(record, finding) or finding.difference.special == "nonfinite":
            return []
        return [op for op in region if op not in self._vouched_for and not is_transparent(op)]

    @functools.cached_property
    def _vouched_for(self) -> set[Record]:
        return set(self._unjudged_behind(self._blame.passed()))

    def _unjudged_behind(self, values: Iterable[Content]) -> list[Record]:
        found: dict[Record, None] = {}
        unvisited = [value.producer for value in values]
        while unvisited:
            record = unvisited.pop()
            if record is not None and record.kind == "op" and record not in found:
                found[record] = None
                unvisited += [v.content.producer for v in record.inputs if not self._blame.is_judged(v.content)]
        return sorted(found, key=lambda record: record.id)

    def _narrow(self, finding: Finding, region: list[Record]) -> Record:
        if finding.difference.special == "nonfinite":
            first = next((op for op in region if _nonfinite(op.outputs) and not _nonfinite(op.inputs)), None)
            if first is not None:
                return first
        extra = [op for op in region if op not in self._pairing.sure and op not in self._pairing.likely]
        suspects = (
            [op for op in region if self._jumps(op, finding)]
            or [op for op in extra if self._drops_precision(op)]
            or [op for op in extra if not is_transparent(op)]
            or extra
        )
        if suspects:
            return suspects[0]
        if not finding.at_input or finding.value.role in ("parameter", "buffer"):
            return finding.record
        if finding.value.content.replaces is not None and finding.record.kind == "op":
            return finding.record
        return finding.record.parent or finding.record  # its own code made the value

    def _jumps(self, op: Record, finding: Finding) -> bool:
        """Whether the operator has a partner with close inputs and a distant result."""
        partner = self._pairing.sure.get(op) or self._pairing.likely.get(op)
        if partner is None:
            return False
        limit = min(finding.difference.error, 1.0) / 4
        return self._error(op.inputs, partner.inputs) < limit < self._error(op.outputs, partner.outputs) < math.inf

    def _error(self, mine: list[Value], theirs: list[Value]) -> float:
        found = [
            other and self._differences.between(v.content, other.content) for v, other in pair_values(mine, theirs)
        ]
        return max((difference.error for difference in found if difference), default=0.0)

    def _drops_precision(self, op: Record) -> bool:
        return any(UNITS.get(value.dtype, 0) > self._unit for value in op.outputs)

    def _cause(self, finding: Finding, record: Record, region: list[Record]) -> Cause:
        return (
            self._special(finding, record)
            or self._precision(finding, record)
            or self._given(finding, record)
            or self._setting(record)
            or (
                ("bits", "Its result differs in the last bits, as rounding would.") if finding.cause == "bits" else None
            )
            or _random(region or [record])
            or self._layout(record, finding)
            or _pattern(finding, self._unit)
            or self._other_operators(finding, record)
            or ("computation", "Its inputs agree and its result does not, by more than rounding explains.")
        )

    def _special(self, finding: Finding, record: Record) -> Cause | None:
        value, other = finding.value, finding.reference
        if finding.cause == "collective":
            return "collective", "This rank's input agrees: the difference came from another rank, or in transit."
        if finding.cause == "flip" and finding.at_input and is_given(value) and not value.content.line.carried:
            return "input", f"Its input `{value.path}` differs: other data, or a choice that rounding flipped before."
        if finding.cause == "flip":
            return "flip", "Rounding flipped a discrete choice, and the results went apart from there."
        if finding.difference.special != "nonfinite" or (finding.at_input and record is finding.record):
            return None
        made = next((each for each in record.outputs if _nonfinite([each])), value)
        if any(has_only_statistics(each.content.summary) for each in (made, other)):
            mine, theirs = (counts_of([each.content.summary]) or "no NaN or Inf" for each in (made, other))
            return "nonfinite", f"It gave {mine}; the reference has {theirs}."
        if made.inf_count and not made.nan_count and not other.inf_count:
            return "overflow", f"{made.inf_count} elements overflowed {made.dtype}; the reference's are finite."
        counts = f"{made.nan_count} NaN and {made.inf_count} Inf"
        return "nonfinite", f"It gave {counts}; the reference has {other.nan_count} NaN and {other.inf_count} Inf."

    def _precision(self, finding: Finding, record: Record) -> Cause | None:
        values = [finding.value, finding.reference, *record.outputs, *record.inputs]
        coarse = max((value.dtype for value in values), key=lambda dtype: UNITS.get(dtype, 0))
        if self._unit < UNITS.get(coarse, 0) and finding.difference.error < 8 * UNITS[coarse]:
            return "precision", f"It drops to {coarse}, while the rest of the run keeps more precision."
        return None

    def _given(self, finding: Finding, record: Record) -> Cause | None:
        value, other = finding.value, finding.reference
        if record.inputs and all(each.status == DEFERRED and each.producer is None for each in record.inputs):
            return "input", "Its input differs already, and no recorded call made it."
        if record is not finding.record or (not finding.at_input and value.content.replaces is None):
            return None
        if value.content.replaces is not None or other.content.replaces is not None:
            return "unseen_write", f"`{value.path}` was changed before this, by code that is no recorded call."
        if value.content.producer is not None:
            return None
        shapes = f": shape {list(value.shape)} against {list(other.shape)}" if value.shape != other.shape else ""
        if value.role in ("parameter", "buffer"):
            return "weight", f"The {value.role} {value.name or value.path} differs{shapes}."
        if record.kind == "value":
            return "result", f"The saved `{value.path}` differs{shapes}. Record with level='mix' to see what made it."
        return "input", f"Its input `{value.path}` differs already{shapes}, and no recorded call made it."

    def _setting(self, record: Record) -> Cause | None:
        sentences = []
        for each in (record.forward if record.kind == "module" else None, record, record.parent):
            partner = each and (self._pairing.sure.get(each) or self._pairing.likely.get(each))
            if each and partner and (each is not record.parent or record.kind == "op"):
                settings = differing_settings(each, partner)[:3]
                if settings:
                    sentences.append(
                        (
                            "argument" if each.kind == "op" or each.phase == "optimizer" else "attribute",
                            ", ".join(map(str, settings)),
                        )
                    )
        if not sentences:
            return None
        distinct = {text: kind for kind, text in reversed(sentences)}
        return sentences[0][0], " ".join(f"Different {kind}: {text}." for text, kind in reversed(distinct.items()))

    def _layout(self, record: Record, finding: Finding) -> Cause | None:
        """Only if the result has the right values in the wrong order, or the reference's input was contiguous."""
        partner = self._pairing.sure.get(record)
        for value, other in pair_values(record.inputs, partner.inputs if partner else []):
            telling = (other and not _is_strided(other)) or is_reordered(finding, self._unit)
            if record.kind == "op" and _is_strided(value) and telling:
                return (
                    "noncontiguous",
                    f"Its input `{value.path}` is not contiguous (strides {list(value.stride)}).",
                )
        return None

    def _other_operators(self, finding: Finding, record: Record) -> Cause | None:
        if finding.difference.special == "shape":
            return "shape", f"Shape {list(finding.value.shape)} against {list(finding.reference.shape)}."
        if record.kind == "op" and record not in self._pairing.sure and record not in self._pairing.likely:
            module = record.parent
            theirs = self._pairing.unpaired_reference_ops.get(module, []) if module else []
            return "operators", f"The reference does not run this operator here.{_listed(' It runs', theirs)}"
        if (theirs := self._pairing.unpaired_reference_ops.get(record, [])) and not is_described(record):
            return "operators", _listed("Only the reference runs", theirs)
        return None


def _culprit(finding: Finding, record: Record, module: str, cause: Cause) -> Culprit:
    place = record.name, module, record.op, record.phase, record.step, record.rank, record.source
    return Culprit(*place, finding.difference.error, finding.input_error, *cause, record.code)


def _common_module(ops: list[Record]) -> str:
    levels = zip(*(op.module.split(".") for op in ops), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def _describe_region(ops: list[Record]) -> str:
    names = dict.fromkeys(name for op in ops for name in op.arguments.get("operators", [op.op]))
    listed = f"{', '.join(list(names)[:8])}{' and more' * (len(names) > 8)}"
    return f"The error arises between two taps of a compiled graph, in a region that runs {listed}."


def _listed(start: str, ops: list[Record]) -> str:
    names = list(dict.fromkeys(op.op for op in ops if not is_transparent(op)) or dict.fromkeys(op.op for op in ops))
    return f"{start} {', '.join(names[:4])}{' and more' * (len(names) > 4)}." if names else ""


def _nonfinite(values: list[Value]) -> bool:
    return any(value.nan_count or value.inf_count for value in values)


def _is_strided(value: Value) -> bool:
    return len(value.stride) == len(value.shape) and not is_row_major(value.shape, value.stride)


def _random(ops: list[Record]) -> Cause | None:
    if any("random" in op.flags and op.arguments.get("dropout_p", "attention" not in op.op) for op in ops):
        return "random", "It draws random numbers, and the two runs drew different ones. Seed both, or use eval()."
    return None


def _pattern(finding: Finding, unit: float) -> Cause | None:
    inherited = finding.input_error / (finding.difference.error or 1.0)
    if (factor := constant_factor(finding, min(0.3, 0.1 + 2 * inherited))) is not None:
        return "scale", f"The result is the reference's times {factor:.3g}."
    if not finding.difference.special and is_reordered(finding, unit):
        return "order", "The result seems to hold the reference's values in another order."
    return None
