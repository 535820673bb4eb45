"""The judge's walk through one step, in the order of the target's records."""

from dataclasses import replace

from npu_probe.analysis import calls
from npu_probe.analysis.distance import Distance
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.gradients import Gradients
from npu_probe.analysis.judge.last_uses import last_views, last_writes, selects_otherwise
from npu_probe.analysis.judge.modules import Modules
from npu_probe.analysis.judge.operators import Operators
from npu_probe.analysis.judge.outcomes import Doubt, Evidence, Finding, Judgement
from npu_probe.analysis.judge.saved_values import judge_saved
from npu_probe.analysis.judge.state import CLEAN, HELD, State
from npu_probe.analysis.judge.updates import judge_update
from npu_probe.analysis.measure.measured import Measured
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record, Value


def walk(measured: Measured, past: Drift) -> tuple[Judgement, Drift]:
    """The outcomes and findings of the values that both runs have, and the drift that they leave."""
    state, records, pairs = State(measured, past), measured.target.records, measured.pairing.pairs
    gradients = Gradients(state)
    modules = Modules(state, gradients)
    operators = Operators(state, modules)
    for state.time, record in enumerate(records):
        call = modules.around(record)
        if record.line.kind == "op":
            operators.judge(record, call)
        elif (pair := pairs.get(record)) is None:
            continue
        elif record.line.kind != "module":
            judge_saved(state, pair, call)
        elif record.line.phase == "optimizer":
            judge_update(state, gradients, pair)
        else:
            modules.close(record)
    gradients.finish()
    _judge_last_views(state)
    _report_last_suspects(state)
    drift = state.drift
    drift.step = records[0].step if records else past.step
    drift.activations = modules.outside.error
    if not modules.calls:
        drift.activations, drift.state = modules.outside.traced, max(drift.state, modules.outside_backward.traced)
    return state.judgement, drift


def _judge_last_views(state: State) -> None:
    """A view that nothing reads was never measured. The two runs' must show the same elements of their bases."""
    for record, value in last_views(state.measured.target.records):
        pair = state.measured.pairing.pairs.get(record)
        other = next((theirs for mine, theirs in pair.outputs if mine is value), None) if pair else None
        is_explained = state.judgement.findings or state.flows.get(value.content, CLEAN).flip
        if (
            pair
            and other
            and not is_explained
            and selects_otherwise(value.content, other.content, record, pair.reference)
        ):
            state.report(Finding(record, value, other, Distance(1.0, 1.0, 1.0), evidence=Evidence.WINDOW))


def _report_last_suspects(state: State) -> None:
    """A suspect counts also where it ends: in a write that outlives the step, or in a result outside the modules."""
    if all(flow.suspect is None or flow.suspect in state.reported for flow in state.flows.values()):
        return
    records = state.measured.target.records
    reading = (r for r in records if not calls.is_view(r))
    read = {each for record in reading for value in record.inputs for each in (value.content, value.content.base)}
    lasting = last_writes(records)
    for record in records:
        for value in record.outputs if record.line.kind == "op" else ():
            suspect = state.flows.get(value.content, CLEAN).suspect
            if suspect is None or value.content in read or value.content.base or value.status == fmt.UNINITIALISED:
                continue
            is_leftovers = suspect.certain and suspect.at_input and value.content in state.leftovers
            if _outlives(record, value, suspect, record in lasting) and not is_leftovers:
                state.report(suspect)
            elif _may_be_kept(state, record, value, suspect):
                state.report(replace(suspect, doubt=Doubt.UNREAD))


def _may_be_kept(state: State, record: Record, result: Value, suspect: Finding) -> bool:
    """Whether a module's own result differs that nothing reads. It is there for a later step, as a growing cache is."""
    pair = state.measured.pairing.pairs.get(record)
    if pair is None or not pair.certain or record.phase != "forward" or record.recomputed or result.written:
        return False
    is_held = pair.outputs[0][0] is result and state.judgement.outcome(*pair.outputs[0]) is HELD
    return is_held and not (suspect in state.reported or suspect.doubt or suspect.distance.special)


def _outlives(record: Record, result: Value, suspect: Finding, is_last_write: bool) -> bool:
    """Whether a suspect counts in a result that nothing reads. An optimizer's are judged by the update."""
    is_update = record.line.phase == "optimizer"
    if result.path == fmt.WRITTEN_PART or result.written:
        is_kept = (is_last_write and result.status == fmt.MEASURED) or record.line.call is None
        return suspect.certain or (is_kept and not is_update)
    # A further result is a by-product, such as attention's logsumexp.
    is_main = result is record.outputs[0] or "." not in result.path
    return is_main and not is_update and (suspect.certain or record.parent is None)
