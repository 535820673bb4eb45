"""Turns findings into culprits: the call to name, its module and source line, and the cause."""

import itertools
from dataclasses import replace

from npu_probe.analysis import calls
from npu_probe.analysis.explain.causes import cause_of, cause_of_update
from npu_probe.analysis.explain.downcasts import lone_downcast
from npu_probe.analysis.explain.facts import Facts, allocation_of, reads_gradients
from npu_probe.analysis.explain.places import Places
from npu_probe.analysis.explain.tokens import is_own_token
from npu_probe.analysis.judge.outcomes import Evidence, Finding
from npu_probe.analysis.result import Culprit, culprit_at
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record


class Explainer:
    """Explains the findings of one step."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._places = facts, Places(facts)

    def explain(self, finding: Finding) -> Culprit:
        record = finding.record
        if finding.evidence is Evidence.WINDOW:
            detail = "This view shows other elements than the reference's, or shows them in another order."
            return self._culprit(finding, record, "view", detail)
        if finding.value is None or finding.other is None:
            is_gradient = finding.evidence is Evidence.ABSENT and record.phase != "forward"
            cause = "gradient" if is_gradient else "update" if finding.evidence is Evidence.UPDATE else "result"
            culprit = self._culprit(finding, finding.subject or record, cause, finding.detail)
            module = culprit.module if finding.parameter is None else _owner(finding.parameter)
            return replace(culprit, module=module, phase="backward" if is_gradient else culprit.phase)
        if calls.is_update(record):
            cause, detail = cause_of_update(self._facts, finding)
            is_common = finding.subject is not None or finding.evidence is Evidence.SETTING
            culprit = self._culprit(finding, record, cause, detail + finding.detail)
            return replace(culprit, module="" if is_common else _owner(finding.parameter or ""))
        if self._facts.past.flip is not None and is_own_token(self._facts, finding):
            return self._facts.past.flip
        return self._of_values(finding)

    def _of_values(self, finding: Finding) -> Culprit:
        value, place = finding.values[0], self._places.of(finding)
        record, (cause, detail) = place.record, cause_of(self._facts, finding, place)
        if (cast := lone_downcast(self._facts, finding)) is not None:
            (record, detail), cause = cast, "precision"
        module = record.module
        if unseen := [
            v for v in record.inputs if v.status == fmt.SKIPPED and v.producer and calls.is_described(record)
        ]:
            cause, detail = "region", f"Its result differs. Its input `{unseen[-1].path}` was not seen "
            detail += f"({unseen[-1].reason}), so the fault lies here or in {unseen[-1].producer}. "
            detail += "Give that result a buffer of its own."
        if (suspects := place.between_taps) and cast is None:
            module = _common_module(suspects)
            record = next((op for op in reversed(suspects) if op.module == module), record)
            is_vague = cause in ("operators", "computation") or (cause == "argument" and record.op == fmt.REGION)
            if is_vague and (len(suspects) > 1 or record.op == fmt.REGION):
                cause, detail = "region", _describe_region(suspects)
        if finding.parameter and value.written and (record.kind, record.phase) == ("module", "backward"):
            module, detail = _owner(finding.parameter), f"The gradient of {finding.parameter} differs. {detail}"
        if (finding.subject or record).recomputed:
            remedy = "It draws random numbers anew. Checkpoint with preserve_rng_state=True."
            detail = (
                f"It differs when it is recomputed for the backward pass. {remedy if cause == 'random' else detail}"
            )
        culprit = replace(self._culprit(finding, record, cause, detail), module=module)
        if record.kind == "op" and record.call is None and reads_gradients(record):
            return replace(culprit, phase="optimizer")
        if record.kind == "module" and (allocation := allocation_of(value.content)) and allocation.source:
            return replace(culprit, source=allocation.source, code=allocation.code)
        return culprit

    def _culprit(self, finding: Finding, record: Record, cause: str, detail: str) -> Culprit:
        pair = self._facts.pairs.get(record)
        given = self._facts.error(pair.inputs) if pair is not None and record.kind == "op" else finding.input_error
        culprit = culprit_at(record, cause, detail, finding.distance.error)
        return replace(culprit, input_error=0.0 if cause in ("input", "weight") else given, parameter=finding.parameter)


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _common_module(ops: list[Record]) -> str:
    levels = zip(*(op.module.split(".") for op in ops), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def _describe_region(ops: list[Record]) -> str:
    names = dict.fromkeys(name for op in ops for name in op.arguments.get("operators", [op.op]))
    if not names:
        return "The error arises inside a compiled graph that was recorded at its boundary only."
    listed = f"{', '.join(list(names)[:8])}{' and more' * (len(names) > 8)}"
    return f"The error arises between two taps of a compiled graph, in a region that runs {listed}."
