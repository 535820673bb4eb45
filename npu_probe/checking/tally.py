"""Sums up the outcomes of a dump's calls. It needs no torch."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from npu_probe.checking.outcome import Outcome
from npu_probe.storage.records import Record

# They fill a tensor with random numbers and read none, so no value of theirs is the right one.
_DRAWS = re.compile(
    r"aten\.(rand(n|int|perm)?(_like)?|(uniform|normal|random|exponential|geometric|cauchy|log_normal)_)\.\w+"
    r"|aten\.bernoulli(_\.float|\.p)"
)


@dataclass
class Failure:
    """The first failing call of one operator at one place."""

    record: Record
    outcome: Outcome
    calls: int = 0


@dataclass
class UncheckedCalls:
    """The calls that were not checked for one reason."""

    first: str  # where the first of them is
    operators: Counter[str] = field(default_factory=Counter)


Reasons = dict[tuple[str, str], UncheckedCalls]  # by cause and detail


class Tally:
    """The outcomes so far. `accept` names unchecked calls that are no gap; it never excuses a failure."""

    def __init__(self, accept: Sequence[str] = ()) -> None:
        self.total = self.checked = 0
        self.operators: set[str] = set()
        self.failures: dict[tuple[str, str, str, str | None], Failure] = {}
        self.unchecked: Reasons = {}
        self.accepted: Reasons = {}
        self.draws: Reasons = {}
        self.as_on_cpu: Counter[str] = Counter()
        self.partial: Counter[str] = Counter()  # calls with a result that their reference leaves off
        self.sensitivities: dict[str, tuple[float, str]] = {}  # of each operator, the largest, and its call's name
        self.unused_globs = list(dict.fromkeys(accept))
        self._accept = accept

    def add(self, record: Record, outcome: Outcome) -> None:
        self.total += 1
        self.operators.add(record.op)
        if outcome.state == "unchecked":
            self._add_unchecked(record, outcome)
            return
        self.checked += 1
        if outcome.state == "failed":
            place = record.op, record.module, record.phase, record.source
            self.failures.setdefault(place, Failure(record, outcome)).calls += 1
        elif outcome.cause:
            (self.as_on_cpu if outcome.cause == "as_on_cpu" else self.partial)[record.op] += 1
        if outcome.sensitivity > self.sensitivities.get(record.op, (0.0, ""))[0]:
            self.sensitivities[record.op] = outcome.sensitivity, record.name

    def _add_unchecked(self, record: Record, outcome: Outcome) -> None:
        globs = [glob for glob in self._accept if glob == outcome.cause or _matches(glob, record)]
        self.unused_globs = [glob for glob in self.unused_globs if glob not in globs]
        reasons = self.accepted if globs else self.draws if _DRAWS.fullmatch(record.op) else self.unchecked
        place = f"in {record.module or 'the top level'}" + (f" at {record.source}" if record.source else "")
        reasons.setdefault((outcome.cause, outcome.detail), UncheckedCalls(place)).operators[record.op] += 1


def _matches(glob: str, record: Record) -> bool:
    """Whether a glob names the call's operator, its module or a module around that, as in the option `include`."""
    names = [record.op, *itertools.accumulate(record.module.split("."), "{}.{}".format)]
    if record.op.count(".") == 2:
        namespace, name, _ = record.op.split(".")
        names += [f"{namespace}.{name}", f"{namespace}::{name}", name]
    return any(name == glob or fnmatchcase(name, glob) for name in names)
