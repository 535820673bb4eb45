"""Turns a finding into a culprit: narrows it to one call, and names the cause where the dumps show it."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from npu_probe.analysis import calls
from npu_probe.analysis.arrays import known_elements
from npu_probe.analysis.distance import Distance, Special, constant_factor, largest
from npu_probe.analysis.judge import rounding
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.outcomes import Evidence, Finding, Judgement, Kind
from npu_probe.analysis.judge.settings import differing_settings
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.pair.ports import Port
from npu_probe.analysis.result import Culprit, culprit_at
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.numerics.nonfinite import counts as counts_of
from npu_probe.numerics.operators import allocates, casts, is_built_in
from npu_probe.storage import format as fmt
from npu_probe.storage.geometry import is_row_major
from npu_probe.storage.records import Content, Record, Value
from npu_probe.summary.model import has_only_statistics

Cause = tuple[str, str]  # a stable code, and a sentence
_PASSED = (Kind.EQUAL, Kind.WITHIN)


class Explainer:
    """Explains the findings of one step. `past` is what the steps before it have left."""

    def __init__(self, measured: Measured, judgement: Judgement, past: Drift) -> None:
        self._measured, self._judgement, self._past = measured, judgement, past
        self._pairs, self._unit = measured.pairing.pairs, measured.precision.unit

    def explain(self, finding: Finding) -> Culprit:
        value, other = finding.value, finding.other
        if value is None or other is None or finding.evidence is Evidence.WINDOW:
            return self._of_sentence(finding)
        if calls.is_update(finding.record):
            return self._of_update(finding, value, other)
        if self._is_given_token(finding) and self._past.flip is not None and not calls.is_given(value) | self._is_other_data(value):
            return self._past.flip
        region = self._region(finding, value)
        record = self._narrow(finding, value, region)
        cause, detail = self._cause(finding, value, other, record, region)
        module = record.module
        if (cast := self._lone_cast(finding, record)) is not None:
            record, detail = cast
            module, cause = record.module, "precision"
        for unseen in (v for v in record.inputs if v.status == fmt.SKIPPED and v.producer and calls.is_described(record)):
            cause, detail = "region", f"Its result differs. Its input `{unseen.path}` was not seen ({unseen.reason}), "
            detail += f"so the fault lies here or in {unseen.producer}. Give that result a buffer of its own."
        if suspects := self._between_taps(finding, record, region):
            module = _common_module(suspects)
            record = next((op for op in reversed(suspects) if op.module == module), record)
            is_vague = cause in ("operators", "computation") or (cause == "argument" and record.op == fmt.REGION)
            if is_vague and (len(suspects) > 1 or record.op == fmt.REGION):
                cause, detail = "region", _describe_region(suspects)
        if finding.parameter and (value.written and record.kind == "module" and record.phase == "backward"):
            module, detail = finding.parameter.rpartition(".")[0], f"The gradient of {finding.parameter} differs. {detail}"
        if (finding.subject or record).recomputed:
            remedy = "It draws random numbers anew. Checkpoint with preserve_rng_state=True."
            detail = f"It differs when it is recomputed for the backward pass. {remedy if cause == 'random' else detail}"
        phase = "optimizer" if record.call is None and record.kind == "op" and self._reads_gradients(record) else record.phase
        culprit = self._culprit(finding, record, cause, detail)
        if (allocation := _allocation(value.content)) is not None and record.kind == "module":
            culprit = replace(culprit, source=allocation.source or culprit.source, code=allocation.code or culprit.code)
        return replace(culprit, module=module, phase=phase)

    def _culprit(self, finding: Finding, record: Record, cause: str, detail: str) -> Culprit:
        pair = self._pairs.get(record)
        measured = self._error(pair.inputs) if pair is not None and record.kind == "op" else finding.input_error
        culprit = culprit_at(record, cause, detail, finding.distance.error)
        return replace(culprit, input_error=0.0 if cause in ("input", "weight") else measured, parameter=finding.parameter)

    def _of_sentence(self, finding: Finding) -> Culprit:
        """For a finding that needs no narrowing."""
        if finding.evidence is Evidence.WINDOW:
            detail = "This view shows other elements than the reference's, or shows them in another order."
            return self._culprit(finding, finding.record, "view", detail)
        is_gradient = finding.evidence is Evidence.ABSENT and finding.record.phase != "forward"
        culprit = self._culprit(finding, finding.subject or finding.record, "gradient" if is_gradient else "result", finding.detail)
        module = culprit.module if finding.parameter is None else finding.parameter.rpartition(".")[0]
        return replace(culprit, module=module, phase="backward" if is_gradient else culprit.phase)

    def _partner(self, record: Record, default: Record) -> Record:
        return self._pairs[record].reference if record in self._pairs else default

    def _error(self, ports: Iterable[Port]) -> float:
        found = (self._measured.distances.between(a.content, b.content) for a, b in ports if a and b)
        return max((distance.error for distance in found if distance), default=0.0)

    # Where

    def _region(self, finding: Finding, value: Value) -> list[Record]:
        """The target's operators that led to the value since anything last agreed, in order."""
        record = finding.record
        if not finding.at_input and record.kind == "op":
            return [record]
        if not finding.at_input and any(calls.is_described(each) for each in (record, self._partner(record, record))):
            return []  # the other side's operators have no partners, which makes none of them suspect
        return self._behind([value.content])

    @functools.cached_property
    def _passed(self) -> set[Content | None]:
        return {mine for (mine, theirs), outcome in self._judgement.outcomes.items() if theirs and outcome.kind in _PASSED}

    @functools.cached_property
    def _settled(self) -> set[Content | None]:
        """The values that passed, or have a finding of their own."""
        found = (finding.value.content for finding in self._judgement.findings if finding.value)
        return self._passed | set(found)

    @functools.cached_property
    def _operators(self) -> dict[str, Record]:
        return {record.name: record for record in self._measured.target.records if record.kind == "op"}

    def _behind(self, values: Iterable[Content]) -> list[Record]:
        found: dict[Record, None] = {}
        unvisited = [value.producer_name for value in values]
        while unvisited:
            record = self._operators.get(unvisited.pop() or "")
            if record is not None and record not in found:
                found[record] = None
                unvisited += [v.content.producer_name for v in record.inputs if v.content not in self._settled and (v.role == "gradient" or record.phase != "backward")]
        return sorted(found, key=lambda record: record.id)

    def _narrow(self, finding: Finding, value: Value, region: list[Record]) -> Record:
        record = finding.record
        maker = record.parent if finding.at_input and record.kind == "module" and value.role != "parameter" else record
        if maker is not None and maker.kind == "module" and not self._measured.pairing.compiled:
            region = [op for op in region if self._is_own(op, maker)]
        if finding.distance.special is Special.NONFINITE:
            first = next((op for op in region if _nonfinite(op.outputs) and not _nonfinite(op.inputs)), None)
            if first is not None:
                return first
        if (writer := self._unseen_writer(value, region)) is not None:
            return writer if record.parent is None and record.kind == "op" or not allocates(writer.op) else maker or record
        extra = [op for op in region if op not in self._pairs]
        suspects = (
            [op for op in region if self._jumps(op, finding)]
            or [op for op in extra if any(UNITS.get(v.dtype, 0) > self._unit for v in op.outputs)]
            or [op for op in extra if not calls.is_transparent(op)]
            or [op for op in extra if not allocates(op.op)]
        )
        if suspects:
            return suspects[0]
        if not finding.at_input or value.role in ("parameter", "buffer"):
            return record
        if record.kind == "op" and record.parent is None and finding.other is not None:
            mine, theirs = calls.maker_of(value.content), calls.maker_of(finding.other.content)
            is_theirs = theirs is not None and theirs.name in self._lone_reference and theirs.call is not None
            same_module = (op for op in self._operators.values() if theirs and (op.module, op.call, op.phase) == (theirs.module, theirs.call, theirs.phase))
            own = [op for op in same_module if op.id < record.id] if is_theirs else []
            return own[-1] if own else self._operators.get(mine.name, record) if mine else record
        return record.parent or record  # its own code made the value

    @functools.cached_property
    def _lone_reference(self) -> set[str]:
        paired = {pair.reference for pair in self._pairs.values()}
        return {record.name for record in self._measured.reference.records if record not in paired}

    def _is_own(self, op: Record, module: Record) -> bool:
        outer = op.parent
        while outer is not None and outer is not module and outer not in self._pairs:
            outer = outer.parent
        return outer is module

    def _unseen_writer(self, value: Value, region: list[Record]) -> Record | None:
        """The allocation that a kernel filled behind the dispatcher's back, or an opaque operator that read it last."""
        for content in (value.content, *(v.content for op in region for v in op.inputs if v.content not in self._passed)):
            if (allocation := _allocation(content)) is not None and allocation.name in self._operators:
                return self._operators[allocation.name]
            if content.replaces is not None:
                readers = [op for op in self._operators.values() if any(v.content is content.replaces for v in op.inputs)]
                if readers and not is_built_in(readers[-1].op):
                    return readers[-1]
        return None

    def _jumps(self, op: Record, finding: Finding) -> bool:
        """Whether the operator has a partner with close inputs and a distant result."""
        pair, limit = self._pairs.get(op), min(finding.distance.error, 1.0) / 4
        if pair is None or not pair.certain and calls.is_transparent(op):
            return False
        is_measured = all(a and b and self._measured.distances.between(a.content, b.content) for a, b in pair.inputs)
        return (is_measured or pair.certain) and self._error(pair.inputs) < limit < self._error(pair.outputs) < math.inf

    def _between_taps(self, finding: Finding, record: Record, region: list[Record]) -> list[Record]:
        """With a compiled run, an operator without a partner is no more suspect than the others around it."""
        is_paired = record in self._pairs and self._pairs[record].certain and record.op != fmt.REGION
        if not self._measured.pairing.compiled or record not in region or is_paired:
            return []
        if self._jumps(record, finding) or finding.distance.special is Special.NONFINITE:
            return []
        return [op for op in region if op not in self._vouched_for and not calls.is_transparent(op)]

    @functools.cached_property
    def _vouched_for(self) -> set[Record]:
        return set(self._behind(content for content in self._passed if content is not None))

    def _reads_gradients(self, record: Record) -> bool:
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

    # Why

    def _cause(self, finding: Finding, value: Value, other: Value, record: Record, region: list[Record]) -> Cause:
        is_bits = finding.evidence is Evidence.BITS
        return (
            self._of_evidence(finding, value, other)
            or self._nonfinite(finding, value, other, record)
            or self._precision(finding, value, other, record)
            or self._given(finding, value, other, record)
            or self._setting(record)
            or (("bits", "Its result differs in the last bits, as rounding would.") if is_bits else None)
            or _random(region or [record])
            or self._layout(record, finding, value, other)
            or self._pattern(finding, value, other, record)
            or self._other_operators(finding, value, other, record)
            or ("computation", self._plainly_wrong(finding, value, other, record))
        )

    def _of_evidence(self, finding: Finding, value: Value, other: Value) -> Cause | None:
        if finding.evidence is Evidence.COLLECTIVE:
            inputs = self._pairs[finding.record].inputs
            agrees = inputs and all(self._judgement.outcome(*port).kind in _PASSED for port in inputs if port[0] and port[0].status == fmt.MEASURED)
            start = "This rank's input agrees: the" if agrees else "The"
            return "collective", f"{start} difference came from another rank, or in transit."
        if finding.evidence is Evidence.NARROWED:
            return "precision", f"The buffer {value.name or value.path} is {value.dtype} against {other.dtype}, in runs that are otherwise of one dtype."
        if finding.evidence is Evidence.FLIP:
            scores = next(((a.content, b.content) for a, b in self._scores(finding.record)), None)
            return "flip", f"Rounding flipped a discrete choice, and the results went apart from there.{_choices(value, other, scores)}"
        if self._is_given_token(finding) and not self._is_other_data(value) and self._last_scores(finding) is not None:
            scores = self._last_scores(finding)
            if _is_last_token(value, other, scores):
                return "flip", f"Its input `{value.path}` has another last token: rounding may have flipped the choice after the call before.{_choices(value, other, scores)}"
        return None

    def _scores(self, record: Record) -> Iterable[tuple[Value, Value]]:
        ports = self._pairs[record].inputs if record in self._pairs and record.kind == "op" else []
        return ((a, b) for a, b in ports if a and b and not is_discrete(a.dtype))

    def _is_given_token(self, finding: Finding) -> bool:
        value, record = finding.value, finding.record
        return value is not None and finding.at_input and is_discrete(value.dtype) and record.parent is None and not finding.distance.special

    def _is_other_data(self, value: Value) -> bool:
        """With operators recorded, a token that the run chose itself has a producer or is carried over."""
        return bool(self._operators) and calls.is_given(value) and not value.content.line.carried

    def _last_scores(self, finding: Finding) -> tuple[Content, Content] | None:
        """The result of the root call before this one, unless a backward pass shows that this is training."""
        scores = self._past.scores if not self._past.state else None
        for record in self._measured.target.records[: finding.time]:
            if record.phase == "backward":
                return None
            if calls.is_root(record) and record in self._pairs:
                ports = ((a, b) for a, b in self._pairs[record].outputs if a and b and len(a.shape) > 1)
                scores = next(((a.content, b.content) for a, b in ports if not is_discrete(a.dtype)), scores)
        distance = scores and self._measured.distances.between(*scores)
        return scores if distance and distance.absolute else None

    def _nonfinite(self, finding: Finding, value: Value, other: Value, record: Record) -> Cause | None:
        if finding.distance.special is not Special.NONFINITE or (finding.at_input and record is finding.record):
            return None
        made = next((each for each in record.outputs if _nonfinite([each])), value)
        if any(has_only_statistics(each.content.summary) for each in (made, other)):
            mine, theirs = (counts_of([each.content.summary]) or "no NaN or Inf" for each in (made, other))
            return "nonfinite", f"It gave {mine}; the reference has {theirs}."
        if made.inf_count and not made.nan_count and not other.inf_count:
            return "overflow", f"{made.inf_count} elements overflowed {made.dtype}; the reference's are finite."
        counts = f"{made.nan_count} NaN and {made.inf_count} Inf"
        stale = [v.path for v in record.inputs if _nonfinite([v]) and v.content not in self._passed and v.nan_count]
        source = f" Its input `{stale[0]}` holds NaN already." if stale else ""
        return "nonfinite", f"It gave {counts}; the reference has {other.nan_count} NaN and {other.inf_count} Inf.{source}"

    def _precision(self, finding: Finding, value: Value, other: Value, record: Record) -> Cause | None:
        theirs = self._measured.pairing.reference_operators.get(record, [])
        values = [value, other, *record.outputs, *record.inputs, *(v for op in theirs for v in op.outputs)]
        coarse = max((each.dtype for each in values), key=lambda dtype: UNITS.get(dtype, 0))
        is_entitled = record.module in self._measured.precision.quantised
        if self._unit < UNITS.get(coarse, 0) and finding.distance.error < 8 * UNITS[coarse] and not is_entitled:
            return "precision", f"It drops to {coarse}, while the rest of the run keeps more precision."
        return None

    def _lone_cast(self, finding: Finding, record: Record) -> tuple[Record, str] | None:
        """Where one run has narrowed a value that the other keeps wide, and that rounding is all that is wrong.

        Positions, timesteps and frequencies are large or multiply what is, so that one rounding moves an angle far.
        """
        maker = finding.record.parent if finding.at_input or finding.record.kind == "op" else finding.record
        if finding.evidence not in (Evidence.ERROR, Evidence.CHOICE) or finding.distance.special or finding.value is None:
            return None
        if maker is None or maker.kind != "module" or maker.phase != "forward" or maker not in self._pairs:
            return None
        pair, distance = self._pairs[maker], finding.distance
        off = distance.absolute / math.sqrt(finding.value.content.size)
        own = [op for op in self._operators.values() if op.parent is maker]
        if distance.resize > rounding.RESIZED or any(op in self._pairs and not is_built_in(op.op) and self._jumps(op, finding) for op in own):
            return None
        has_weights = any(value.role == "parameter" and len(value.shape) > 1 for value in maker.inputs)
        reach = max((largest(v.content.summary) for v in maker.inputs if v.role == "activation"), default=0.0)
        for a, b in pair.inputs:
            if not (a and b) or a.role == "parameter" or UNITS.get(a.dtype, 0) == UNITS.get(b.dtype, 0):
                continue
            narrow, wide = sorted((a, b), key=lambda each: -UNITS.get(each.dtype, 0))
            rounded = UNITS.get(narrow.dtype, 0) * largest(wide.content.summary)
            what = f"is {a.dtype} against {b.dtype}, and {maker.module or 'the model'} amplifies that rounding."
            if a.role == "buffer" and not a.written and (finding.evidence is Evidence.CHOICE or rounded * reach > off and any(is_discrete(v.dtype) for v in maker.inputs)):
                return maker, f"The buffer {a.name or a.path} {what}"
            outer = self._pairs.get(maker.parent) if maker.parent else None
            was_wide = outer is not None and any(x and y and x.fingerprint == y.fingerprint == wide.fingerprint for x, y in outer.inputs)
            if a.role == "activation" and rounded > off and not has_weights and (was_wide or (maker.parent is None and len(a.shape) < 2)):
                cast = self._operators.get(a.producer or "")
                return cast if cast and casts(cast.op) else maker.parent or maker, f"It narrows a value that the other run keeps wide: `{a.path}` {what}"
        for op in own:
            if casts(op.op) and op not in self._pairs and op.inputs and op.outputs and UNITS.get(op.outputs[0].dtype, 0) > UNITS.get(op.inputs[0].dtype, 0):
                is_input = op.inputs[0].content in self._passed and len(op.inputs[0].shape) <= 2 and op.outputs[0].content is not finding.value.content
                if is_input and UNITS[op.outputs[0].dtype] * largest(op.inputs[0].content.summary) > max(off, 0.1):
                    return op, f"It narrows a value to {op.outputs[0].dtype} that the reference keeps wide, and the operators after it amplify that rounding."
        return None

    def _given(self, finding: Finding, value: Value, other: Value, record: Record) -> Cause | None:
        if record.inputs and all(each.status == fmt.DEFERRED and each.producer is None for each in record.inputs):
            return "input", "Its input differs already, and no recorded call made it."
        if fmt.UNINITIALISED in (value.status, other.status):
            side = "It" if value.status == fmt.UNINITIALISED else "The reference"
            return "unseen_write", f"{side} leaves `{value.path}` as `empty` allocated it: nothing wrote to it."
        if fmt.UNDECLARED in (*record.flags, *self._partner(record, record).flags) or (record is not finding.record and any(v.content is value.content.replaces for v in record.inputs) and record.kind == "op"):
            return "undeclared_write", f"It changed `{value.path}`, and its schema does not say that it writes there."
        if _allocation(value.content) or _allocation(other.content):
            return None
        if value.content.replaces is not None or (other.content.replaces is not None and record is finding.record):
            return "unseen_write", f"`{value.path}` was changed before this, by code that is no recorded call."
        if record is not finding.record or not finding.at_input:
            return None
        shapes = f": shape {list(value.shape)} against {list(other.shape)}" if value.shape != other.shape else ""
        if value.role in ("parameter", "buffer"):
            return "weight", f"The {value.role} {value.name or value.path} differs{shapes}."
        if value.producer is not None and value.producer in self._operators:
            return None
        if record.kind == "value":
            return "result", f"The saved `{value.path}` differs{shapes}. Record with level='mix' to see what made it."
        return "input", f"Its input `{value.path}` differs already{shapes}, and no recorded call made it."

    def _setting(self, record: Record) -> Cause | None:
        sentences = []
        for each in (record.forward if record.kind == "module" else None, record, record.parent):
            if each in self._pairs and each is not None and (each is not record.parent or record.kind == "op"):
                if settings := differing_settings(each, self._pairs[each].reference)[:3]:
                    kind = "argument" if each.kind == "op" or each.phase == "optimizer" else "attribute"
                    sentences.append((kind, ", ".join(map(str, settings))))
        if not sentences:
            return None
        distinct = {text: kind for kind, text in reversed(sentences)}
        return sentences[0][0], " ".join(f"Different {kind}: {text}." for text, kind in reversed(distinct.items()))

    def _layout(self, record: Record, finding: Finding, value: Value, other: Value) -> Cause | None:
        """Only if the result has the right values in the wrong order, or the reference's input was contiguous."""
        pair = self._pairs.get(record)
        for mine, theirs in pair.inputs if pair and pair.certain else [(each, None) for each in record.inputs]:
            is_telling = (theirs and not _is_strided(theirs)) or self._is_reordered(finding, value, other)
            if record.kind == "op" and mine and _is_strided(mine) and is_telling:
                return "noncontiguous", f"Its input `{mine.path}` is not contiguous (strides {list(mine.stride)})."
        return None

    def _pattern(self, finding: Finding, value: Value, other: Value, record: Record) -> Cause | None:
        distance = finding.distance
        if distance.special:
            return None
        if not (distance.target_norm and distance.reference_norm) and value.content.size > 1:
            return "scale", "The result is all zeros." if distance.reference_norm else "The reference's result is all zeros."
        unexplained = min(0.3, 0.1 + 2 * finding.input_error / (distance.error or 1.0))
        mine, theirs = self._measured.distances.factors(value.content, other.content)
        if (factor := constant_factor(value.content, other.content, unexplained)) is not None and (mine == theirs or abs(factor * mine / theirs - 1) > distance.error / 2):
            return "scale", f"The result is the reference's times {factor * mine / theirs:.3g}."
        if (scale := self._measured.loss_scale) and distance.resize > 0.9 and self._reads_gradients(record):
            return "scale", f"{scale.sentence}, and this works on the gradients before the scale is divided out."
        if self._is_reordered(finding, value, other):
            return "order", "The result seems to hold the reference's values in another order."
        return None

    def _is_reordered(self, finding: Finding, a: Value, b: Value) -> bool:
        if not a.norm or not b.norm or a.shape != b.shape or not (a.content.summary.sketch and b.content.summary.sketch):
            return False
        tolerance, peak = 4 * (finding.input_error + self._unit), largest(b.content.summary)
        pairs = ((a.min, b.min, peak), (a.max, b.max, peak), (a.norm, b.norm, b.norm / 4))
        is_close = all(abs((x or 0) - (y or 0)) <= tolerance * size for x, y, size in pairs)
        same_mean = abs((a.mean or 0) - (b.mean or 0)) <= tolerance * b.norm / math.sqrt(b.content.size) / 4
        return is_close and same_mean and finding.distance.error > 4 * tolerance

    def _other_operators(self, finding: Finding, value: Value, other: Value, record: Record) -> Cause | None:
        if finding.distance.special is Special.SHAPE:
            return "shape", f"Shape {list(value.shape)} against {list(other.shape)}."
        lone = self._measured.pairing.reference_operators
        if record.kind == "op" and record not in self._pairs and not allocates(record.op):
            theirs = lone.get(record.parent, []) if record.parent else []
            return "operators", f"The reference does not run this operator here.{_listed(' It runs', theirs)}"
        theirs = [op for op in lone.get(record, []) if not calls.is_transparent(op)]
        if theirs and not calls.is_described(record) and not _allocation(value.content):
            return "operators", _listed("Only the reference runs", theirs)
        return None

    def _plainly_wrong(self, finding: Finding, value: Value, other: Value, record: Record) -> str:
        """What is left to say. It claims of the inputs only what was measured."""
        pair = self._pairs.get(record)
        ports = [(a, b) for a, b in pair.inputs if (a or b) and not (a and a.status in calls.HOLDS_NO_DATA)] if pair else []
        passed = [self._judgement.outcome(a, b) for a, b in ports]
        unseen = [v for (a, b), outcome in zip(ports, passed, strict=True) if (v := a or b) and (outcome.kind not in _PASSED or outcome.allowed == math.inf)]
        how = "by more than rounding explains"
        if finding.evidence is Evidence.CHOICE:
            how = f"in {finding.detail} places, more than the error of its scores explains"
        kernel = " A kernel that the dispatcher does not see wrote it." * bool(_allocation(value.content))
        if pair is None or not ports or (unseen and not allocates(record.op)):
            named = f" Its input `{unseen[0].path}` could not be shown to agree." if unseen else ""
            return f"Its result differs {how}.{named}{kernel}"
        own = f"what its own code passes to {finding.record.module}" if finding.at_input and record is finding.record.parent else "its result"
        return f"Its inputs agree and {own} does not, {how}.{kernel}"

    # Updates

    def _of_update(self, finding: Finding, value: Value, other: Value) -> Culprit:
        record, name, distance = finding.record, finding.parameter or value.path, finding.distance
        cause, detail = "update", f"The update of {name} {_how_it_differs(distance)}."
        if finding.evidence is Evidence.SETTING:
            cause, detail = self._setting(record) or (cause, detail)
            extra = [op for op in self._operators.values() if op.phase == "optimizer" and op not in self._pairs]
            is_alike = any(op.phase == "optimizer" and pair.certain for op, pair in self._pairs.items() if op.kind == "op")
            if is_alike and (extra := [op for op in extra if not calls.is_transparent(op)]):
                cause, detail = "operators", f"{detail} {_listed('Only the target runs', extra)}"
        elif finding.evidence is Evidence.BITS:
            cause, detail = "bits", f"{name} has other bits after the update."
        elif value.role == "parameter" and finding.at_input:
            cause, detail = "weight", f"The parameter {name} differs."
        elif finding.at_input:
            cause = "scale" if distance.resize > 0.8 * min(1.0, distance.absolute / (distance.norm or 1.0)) else "gradient"
            detail = f"The gradient of {name} {_how_it_differs(distance)} when the optimizer gets it, as after wrong clipping or unscaling."
        elif distance.special is Special.NONFINITE:
            cause, detail = "nonfinite", f"The update leaves {counts_of([value.content.summary]) or 'no NaN or Inf'} in {name}; the reference has {counts_of([other.content.summary]) or 'none'}."
        elif finding.input_error < distance.error / 8 and distance.target_norm and not _is_multiple(distance):
            detail += " Its gradient is much closer, so look at the optimizer's state."
        is_common = finding.subject is not None or finding.evidence is Evidence.SETTING
        culprit = self._culprit(finding, record, cause, detail + finding.detail)
        return replace(culprit, module="" if is_common else name.rpartition(".")[0], parameter=name)


def _is_multiple(distance: Distance) -> bool:
    sizes = distance.target_norm, distance.reference_norm
    return distance.absolute < 1.1 * abs(sizes[0] - sizes[1]) or distance.absolute > 0.9 * sum(sizes)


def _how_it_differs(distance: Distance) -> str:
    mine, theirs = distance.target_norm, distance.reference_norm
    if distance.special or not (mine or theirs):
        return "differs"
    if not (mine and theirs):
        return f"is lost in the {'reference' if mine else 'target'}"
    if distance.absolute > 0.9 * (mine + theirs):
        return "has the opposite direction"
    return f"is {mine / theirs:.3g} times the reference's" if _is_multiple(distance) else f"is {distance.error:.0%} off"


def _allocation(content: Content) -> Record | None:
    """The call of `empty` whose memory holds it, if no recorded operator wrote it there."""
    earlier = content.replaces if content.replaces is not None else content
    maker = earlier.producer
    return maker if maker is not None and maker.kind == "op" and allocates(maker.op) else None


def _is_last_token(value: Value, other: Value, scores: tuple[Content, Content] | None) -> bool:
    """Whether two batches of tokens differ in their last column alone, and the scores are of as many sequences."""
    mine, theirs = known_elements(value.content), known_elements(other.content)
    if scores is None or mine is None or theirs is None or len(value.shape) != 2 or scores[0].line.shape[0] != value.shape[0]:
        return False
    differs = (mine != theirs).reshape(value.shape)
    return not differs[:, :-1].any() and max(mine.max(), theirs.max()) < scores[0].line.shape[-1]


def _choices(value: Value, other: Value, scores: tuple[Content, Content] | None) -> str:
    """The first two choices that differ, and by how much each run preferred its own."""
    mine, theirs = known_elements(value.content), known_elements(other.content)
    if mine is None or theirs is None or mine.size != theirs.size or not (mine != theirs).any():
        return ""
    at = int((mine != theirs).argmax())
    first, second = int(mine[at]), int(theirs[at])
    text = f" The target chose {first} and the reference {second}"
    if scores is None or not scores[0].line.shape or not 0 <= min(first, second) <= max(first, second) < scores[0].line.shape[-1]:
        return f"{text}."
    rows = [None if (each := known_elements(content)) is None else each.reshape(-1, content.line.shape[-1]) for content in scores]
    if rows[0] is None or rows[1] is None:
        spread = math.dist(*(_sketch(content) for content in scores)) / math.sqrt(scores[0].size)
        return f"{text}. The runs' scores differ by {spread:.2g} on average, so the margin was about that or less."
    chosen = value.content.size // (value.shape[-1] if len(value.shape) > 1 else 1)
    row = (at // (value.content.size // chosen) + 1) * (len(rows[0]) // chosen) - 1 if len(rows[0]) != value.content.size else at
    a, b = rows[0][row], rows[1][row]
    return f"{text}, by a margin of {a[first] - a[second]:.2g} and {b[second] - b[first]:.2g} in their scores."


def _sketch(content: Content) -> Sequence[float]:
    return np.frombuffer(content.summary.sketch or bytes(256), "<f4").tolist()  # type: ignore[no-any-return]


def _common_module(ops: list[Record]) -> str:
    levels = zip(*(op.module.split(".") for op in ops), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def _describe_region(ops: list[Record]) -> str:
    names = dict.fromkeys(name for op in ops for name in op.arguments.get("operators", [op.op]))
    listed = f"{', '.join(list(names)[:8])}{' and more' * (len(names) > 8)}"
    return f"The error arises between two taps of a compiled graph, in a region that runs {listed}."


def _listed(start: str, ops: list[Record]) -> str:
    names = list(dict.fromkeys(op.op for op in ops if not calls.is_transparent(op)) or dict.fromkeys(op.op for op in ops))
    return f"{start} {', '.join(names[:4])}{' and more' * (len(names) > 4)}." if names else ""


def _nonfinite(values: list[Value]) -> bool:
    return any(value.nan_count or value.inf_count for value in values)


def _is_strided(value: Value) -> bool:
    return len(value.stride) == len(value.shape) and not is_row_major(value.shape, value.stride)


def _random(ops: list[Record]) -> Cause | None:
    if any("random" in op.flags and op.arguments.get("dropout_p", "attention" not in op.op) for op in ops):
        return "random", "It draws random numbers, and the two runs drew different ones. Seed both, or use eval()."
    return None
