"""The result of `replay`, from the outcomes of a dump's calls."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from npu_probe.analysis.result import Culprit, Result
from npu_probe.analysis.single.inspection import culprit_at, gaps_of
from npu_probe.checking.tally import Failure, Reasons, Tally, UncheckedCalls
from npu_probe.storage.reader import Run

_MOST_SENSITIVE = 3
_WORTH_NAMING = 10.0  # a sensitivity
_MOST_NAMED = 4  # operators in a sentence
_RECORD = "npu-probe run -o NEW_DUMP --task check --level mix -- YOUR_COMMAND"
_REGISTER = "register a reference with npu_probe.register_reference, and add --references FILE"
_REMEDIES = {
    "no_reference": _REGISTER,
    "not_allowed": _REGISTER,
    "no_kernel": _REGISTER,
    "not_covered": _REGISTER,
    "own_reference": _REGISTER,
    "bad_reference": "mend the reference",
    "damaged": "copy or record the dump again",
    "not_saved": f"record with `{_RECORD}`",
    "not_read": f"record with `{_RECORD}`",
    "not_measured": "record again with a larger --max-tensor-bytes, if their size is the reason",
    "too_large": 'raise --max-memory, or max_tensor_bytes for task="check"',
    "fused": "record the model without torch.compile",
    "random": "record with dropout off, or compare two runs",
    "collective": "see `npu-probe ranks`",
}
_ACCEPTED_BY_CAUSE = ("not_saved", "collective", "fused")  # no name tells these calls from others


@dataclass(frozen=True, kw_only=True)
class WrongOperator(Culprit):
    """An operator that failed at one place in the model."""

    allowed: float  # the relative L2 error that would have passed
    sensitivity: float
    calls: int


@dataclass
class CheckedCalls:
    """Counts of the calls that compute something."""

    total: int = 0
    checked: int = 0


@dataclass
class UncheckedOperator:
    op: str
    calls: int
    cause: str
    detail: str
    accepted: bool  # by --accept, or as a random draw; otherwise it is a gap


@dataclass
class SensitiveCall:
    name: str
    sensitivity: float


@dataclass(kw_only=True)
class ReplayResult(Result):
    """The result of `replay`. Its verdict is "rounding", "diverged" or "inconclusive"."""

    coverage: CheckedCalls = field(default_factory=CheckedCalls)
    unchecked: list[UncheckedOperator] = field(default_factory=list)
    sensitive: list[SensitiveCall] = field(default_factory=list)  # those that most amplify an error in their inputs
    repro: list[str] = field(default_factory=list)

    def _has_checked(self) -> bool:
        return self.coverage.checked > 0

    def _word_for_pass(self) -> str:
        return "rounding"


def conclude_replay(run: Run, tally: Tally, command: Sequence[str]) -> ReplayResult:
    """`command` is the command line so far, which a gap extends to the next one."""
    gaps = gaps_of(run)
    if not tally.checked:
        gaps.append(
            f'Nothing was checked. Record with `{_RECORD}`, with task="tensor", '
            'or with tensors=["*.mlp"] for a part of the model.'
        )
    gaps += [_gap(*reason, calls, command) for reason, calls in tally.unchecked.items()]
    sensitive = sorted(tally.sensitivities.values(), reverse=True)[:_MOST_SENSITIVE]
    return ReplayResult(
        culprits=[_culprit(failure) for failure in tally.failures.values()],
        gaps=gaps,
        notes=[*_notes(run, tally), *run.warnings],
        coverage=CheckedCalls(tally.total, tally.checked),
        unchecked=[*_listed(tally.unchecked, False), *_listed(tally.accepted, True), *_listed(tally.draws, True)],
        sensitive=[SensitiveCall(name, sensitivity) for sensitivity, name in sensitive if sensitivity > _WORTH_NAMING],
    )


def _culprit(failure: Failure) -> WrongOperator:
    outcome = failure.outcome
    error = math.inf if outcome.error is None else outcome.error
    culprit = culprit_at(failure.record, outcome.cause, outcome.detail, error)
    return WrongOperator(**vars(culprit), allowed=outcome.allowed, sensitivity=outcome.sensitivity, calls=failure.calls)


def _listed(reasons: Reasons, accepted: bool) -> Iterator[UncheckedOperator]:
    for (cause, detail), calls in reasons.items():
        for op, count in calls.operators.most_common():
            yield UncheckedOperator(op, count, cause, detail, accepted)


def _counted(operators: Counter[str]) -> str:
    named = [f"{op} ({calls:,})" for op, calls in operators.most_common(_MOST_NAMED)]
    return ", ".join(named) + (f" and {len(operators) - len(named)} more" if len(named) < len(operators) else "")


def _gap(cause: str, detail: str, calls: UncheckedCalls, command: Sequence[str]) -> str:
    globs = [cause] if cause in _ACCEPTED_BY_CAUSE or len(calls.operators) > _MOST_NAMED else calls.operators
    accepting = shlex.join([*command, *(word for glob in globs for word in ("--accept", glob))])
    remedy = f" To check them, {_REMEDIES[cause]}." if cause in _REMEDIES else ""
    return f"{_counted(calls.operators)}, first {calls.first}: {detail}.{remedy} To pass without them: {accepting}"


def _notes(run: Run, tally: Tally) -> Iterator[str]:
    for (_, detail), calls in tally.accepted.items():
        yield f"Accepted without a check: {_counted(calls.operators)}: {detail}."
    for glob in tally.unused_globs:
        yield f"--accept {shlex.quote(glob)} matches no unchecked call."
    for calls in tally.draws.values():
        yield f"Random draws have no right value, and were not checked: {_counted(calls.operators)}."
    if tally.partial:
        yield f"Results that the reference leaves off were not checked: {_counted(tally.partial)}."
    if tally.as_on_cpu:
        yield f"Less exact than the dtype allows, but so is torch's CPU kernel: {_counted(tally.as_on_cpu)}."
    config = run.header().config
    if narrowed := [f"{option}={list(config[option])}" for option in ("include", "exclude") if config.get(option)]:
        yield f"The dump was recorded with {' and '.join(narrowed)}, so it holds only a part of the calls."
