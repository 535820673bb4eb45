"""Checks that ranks agree: on parameters and gradients that should be equal, and on their collectives."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from npu_probe.analysis.distance import Differences
from npu_probe.analysis.patterns import factor_between
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.single.collectives import CollectiveMatcher
from npu_probe.analysis.single.inspection import RankInspection, culprit_at, gaps_of
from npu_probe.analysis.single.monitored_ranks import check_metrics
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value
from npu_probe.summary.model import SKETCH_FLOOR, sketch_vector

_STAGES = ("parameter", "gradient", "update")


class Replica(NamedTuple):
    """What one rank holds for one parameter, and the call that last wrote or used it."""

    content: Content
    call: Culprit
    changed: bool = False  # a gradient that is no longer what backward left


@dataclass
class RankState:
    values: dict[tuple[str, str], Replica] = field(default_factory=dict)  # by stage and parameter
    has_optimizer: bool = False


def check_ranks(run: Run, ignore: Sequence[str] = ()) -> RankInspection:
    if is_monitored(run):
        return check_metrics(run, ignore)
    result = RankInspection()
    matcher = CollectiveMatcher(run.ranks)
    unreduced: list[Culprit] = []  # gradients that may yet be reduced by code that we did not see
    reduced_unseen = False
    for step in run.steps if len(run.ranks) > 1 else []:
        states = {}
        for rank in run.ranks:
            records = list(run.records(step, rank))
            matcher.add(records)
            states[rank] = _gather(records)
        before, gradients, after = (list(_mismatches(stage, states, ignore, result)) for stage in _STAGES)
        reduced_unseen |= bool(unreduced) and not before
        if before:
            result.culprits = unreduced or before
        elif after or all(state.has_optimizer for state in states.values()):
            result.culprits = gradients or after
        unreduced = gradients
        if result.culprits or matcher.culprits:
            break
    else:
        result.culprits = [] if reduced_unseen else unreduced
        matcher.finish()
    result.culprits = sorted(matcher.culprits + result.culprits, key=lambda culprit: culprit.step)
    result.checked += matcher.checked
    result.gaps += gaps_of(run)
    if len(run.ranks) < 2:
        result.gaps.append("The dump holds one rank. Record at least two.")
    elif not result.checked:
        result.gaps.append("No parameter, gradient or collective is recorded on two ranks. Record at level mix.")
    if run.header().config.get("level") == "L0":
        result.notes.append("Level L0 records no collectives, so those were not checked.")
    return result


def _is_replica(value: Value) -> bool:
    return value.norm is not None and (value.shard is None or value.shard.kind == "replicated")


def _gather(records: Sequence[Record]) -> RankState:
    state = RankState()
    held = state.values
    gradient_of: dict[Content, str] = {}
    sharded = {v.name for r in records for v in r.inputs if v.shard and v.shard.kind != "replicated" and v.name}

    def hold(stage: str, name: str, value: Value, record: Record, changed: bool = False) -> None:
        if _is_replica(value) and name not in sharded:
            held[stage, name] = Replica(value.content, culprit_at(record, stage, ""), changed)
            if stage == "gradient":
                gradient_of[value.content] = name

    for record in records:
        is_update = record.kind == "module" and record.phase == "optimizer"
        state.has_optimizer |= is_update
        for value in record.inputs:
            name = value.path.removesuffix(".grad")
            if value.role == "parameter" and value.name and value.content.base is None and not is_update:
                if ("parameter", value.name) not in held:
                    hold("parameter", value.name, value, record)
            elif is_update and value.role == "gradient" and gradient_of.get(value.content) != name:
                hold("gradient", name, value, value.content.producer or record, changed=True)
        overwritten = {value.path: gradient_of.get(value.content) for value in record.inputs if value.written}
        for value in record.outputs:
            if value.written and value.role == "parameter" and value.name and value.content.base is None:
                hold("update", value.name, value, record)
            elif value.written and record.kind == "module" and record.phase == "backward":
                hold("gradient", value.path.removesuffix(".grad"), value, record)
            elif record.phase != "optimizer" and record.kind == "op" and (owner := overwritten.get(value.path)):
                hold("gradient", owner, value, record, changed=True)
    return state


def _mismatches(
    stage: str, states: dict[int, RankState], ignore: Sequence[str], result: RankInspection
) -> Iterator[Culprit]:
    differences = Differences()
    names = dict.fromkeys(name for state in states.values() for each, name in state.values if each == stage)
    for name in names:
        copies = [state.values[stage, name] for state in states.values() if (stage, name) in state.values]
        if len(copies) < 2 or any(fnmatchcase(name, pattern) for pattern in ignore):
            continue
        result.checked += 1
        votes = Counter(copy.content.summary.fingerprint for copy in copies)
        usual = min(copies, key=lambda copy: (-votes[copy.content.summary.fingerprint], copy.changed))
        for copy in copies:
            difference = differences.between(copy.content, usual.content)
            # Ranks that each compute the same thing may differ in the last bit.
            allowed = max(UNITS.get(copy.content.line.dtype, 0.0) / 4, 2 * SKETCH_FLOOR)
            if difference is not None and difference.error > allowed:
                cause, detail = _explain(stage, name, copy, usual)
                module = name.rpartition(".")[0]
                yield replace(copy.call, name=name, module=module, error=difference.error, cause=cause, detail=detail)
                break


def _explain(stage: str, name: str, odd: Replica, usual: Replica) -> tuple[str, str]:
    ranks = f"rank {odd.call.rank} and rank {usual.call.rank}"
    if stage == "parameter":
        return "weight", f"{name} differs between {ranks} when the step begins. If it is sharded by hand, --ignore it."
    if stage == "update":
        return "update", f"{name} differs between {ranks} after the update, though its gradient did not."
    a, b = sketch_vector(odd.content.summary), sketch_vector(usual.content.summary)
    if a is not None and b is not None and odd.content.size > 1 and (factor := factor_between(a, b, 0.05)) is not None:
        scaled = f"The gradient of {name} on rank {odd.call.rank} is {factor:.3g} times that on rank {usual.call.rank}"
        return "scale", f"{scaled}, as after clipping or unscaling on one rank alone."
    return "gradient", f"The gradient of {name} differs between {ranks}, as it does when an all-reduce is missing."
