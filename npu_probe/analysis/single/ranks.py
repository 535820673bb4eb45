"""Checks that ranks agree: on parameters and gradients that should be equal, and on their collectives."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from npu_probe.analysis.distance import Differences
from npu_probe.analysis.patterns import factor_between
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.single.collectives import CollectiveMatcher
from npu_probe.analysis.single.inspection import (
    RankInspection,
    after_update,
    culprit_at,
    ranks_gaps,
    record_again,
    replica_allowance,
    unmeasured_gap,
)
from npu_probe.analysis.single.monitored_ranks import check_metrics
from npu_probe.storage import format as fmt
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value
from npu_probe.summary.model import sketch_vector

_STAGES = ("parameter", "gradient", "update")
_NO_DATA = (fmt.DESTINATION, fmt.UNINITIALISED)


class Replica(NamedTuple):
    """What one rank holds for one parameter, and the call that last wrote or used it."""

    content: Content
    call: Culprit
    changed: bool = False  # a gradient that is no longer what backward left


@dataclass
class RankState:
    """What one rank holds in one step."""

    values: dict[tuple[str, str], Replica] = field(default_factory=dict)  # by stage and parameter
    has_optimizer: bool = False


def check_ranks(run: Run, ignore: Sequence[str] = ()) -> RankInspection:
    """The first step in which the ranks differ. `ignore` holds globs of parameters that are meant to."""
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
        before, gradients, after = map(_StepCheck(states, ignore, result).mismatches, _STAGES)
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
    result.count("collectives", matcher.checked)
    if reduced_unseen and "gradients" in result.compared:
        result.compared.remove("gradients")
        result.notes.append(
            "Gradients differ as recorded, but the next step's parameters agree: they are reduced later."
        )
    if run.header().config.get("task") == "structure":
        result.gaps.clear()  # the next gap says it for all values
    result.gaps += ranks_gaps(run)
    if not result.checked and not result.gaps:
        remedy = record_again("--level mix")
        result.gaps.append(f"No parameter, gradient or collective is recorded on two ranks. Record with {remedy}.")
    if run.header().config.get("level") == "L0":
        result.notes.append("Level L0 records no collectives, so those were not checked.")
    return result


def _is_replica(value: Value) -> bool:
    holds_data = value.content.size and value.device != "meta" and value.status not in _NO_DATA
    return bool(holds_data) and (value.shard is None or value.shard.kind == "replicated")


def _is_measured(replica: Replica | None) -> bool:
    return replica is not None and replica.content.summary.nan_count is not None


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
                is_read = value.nan_count is not None or value.status == fmt.SKIPPED
                if is_read and not _is_measured(held.get(("parameter", value.name))):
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


class _StepCheck:
    """Compares the replicas of one step. It counts them in `result`, and adds a gap for each that it cannot compare."""

    def __init__(self, states: dict[int, RankState], ignore: Sequence[str], result: RankInspection) -> None:
        self._states, self._ignore, self._result = states, ignore, result
        self._differences = Differences()
        self._agreed: set[tuple[str, str]] = set()  # by stage and parameter; on every rank that holds it
        self._had_gaps = bool(result.gaps)  # those of the first step that has any stand for all

    def mismatches(self, stage: str) -> list[Culprit]:
        keys = (key for state in self._states.values() for key in state.values)
        names = dict.fromkeys(name for each, name in keys if each == stage)
        wanted = (name for name in names if not any(fnmatchcase(name, pattern) for pattern in self._ignore))
        return [culprit for name in wanted if (culprit := self._compare(stage, name)) is not None]

    def _compare(self, stage: str, name: str) -> Culprit | None:
        copies = [state.values[stage, name] for state in self._states.values() if (stage, name) in state.values]
        is_whole = stage != "gradient" or self._has_every_gradient(name, copies[0])
        if len(copies) < 2:
            return None
        measured = [copy for copy in copies if _is_measured(copy)]
        votes = Counter(copy.content.summary.fingerprint for copy in measured)
        usual = min(measured, key=lambda copy: (-votes[copy.content.summary.fingerprint], copy.changed), default=None)
        if len(measured) > 1:
            self._result.count("gradients" if stage == "gradient" else "parameters")
        for copy in copies:
            difference = None if usual is None else self._differences.between(copy.content, usual.content)
            if usual is None or difference is None:
                what = f"The gradient of {name}" if stage == "gradient" else name
                self._add_gap(unmeasured_gap(what, copy.call, copy.content), is_whole)
                is_whole = False
            elif difference.error > replica_allowance(copy.content.line.dtype):
                cause, detail = _explain(stage, name, copy, usual, ("gradient", name) in self._agreed)
                module = name.rpartition(".")[0]
                return replace(copy.call, name=name, module=module, error=difference.error, cause=cause, detail=detail)
        if is_whole:
            self._agreed.add((stage, name))
        return None

    def _has_every_gradient(self, name: str, first: Replica) -> bool:
        """Whether each rank that used the parameter has its gradient. If not, that is a gap."""
        for rank, state in self._states.items():
            if ("parameter", name) in state.values and ("gradient", name) not in state.values:
                call = first.call
                place = f"step {call.step}" + (f", {call.source}" if call.source else "")
                self._add_gap(
                    f"{name} has a gradient on rank {call.rank} ({place}), and none on rank {rank}, which uses it "
                    f"too. If that is meant, add --ignore {shlex.quote(name)}."
                )
                return False
        return True

    def _add_gap(self, gap: str, is_new: bool = True) -> None:
        if is_new and not self._had_gaps:
            self._result.add_gap(gap)


def _explain(stage: str, name: str, odd: Replica, usual: Replica, gradient_agrees: bool) -> tuple[str, str]:
    ranks = f"rank {odd.call.rank} and rank {usual.call.rank}"
    if stage == "parameter":
        return "weight", f"{name} differs between {ranks} when the step begins. If it is sharded by hand, --ignore it."
    if stage == "update":
        return "update", after_update(f"{name} differs between {ranks}", gradient_agrees)
    a, b = sketch_vector(odd.content.summary), sketch_vector(usual.content.summary)
    if a is not None and b is not None and odd.content.size > 1 and (factor := factor_between(a, b, 0.05)) is not None:
        scaled = f"The gradient of {name} on rank {odd.call.rank} is {factor:.3g} times that on rank {usual.call.rank}"
        return "scale", f"{scaled}, as after clipping or unscaling on one rank alone."
    return "gradient", f"The gradient of {name} differs between {ranks}, as it does when an all-reduce is missing."
