"""Sums up the outcomes of a dump's calls. It needs no torch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from npu_probe.checking.outcome import Outcome
from npu_probe.storage.records import Record

_MOST_SENSITIVE = 3
_WORTH_NAMING = 10.0
_GAPS = ("bad_reference", "damaged")  # the user meant these to be checked


@dataclass
class Failure:
    """The first failing call of one operator at one place."""

    record: Record
    outcome: Outcome
    calls: int = 0


@dataclass
class Tally:
    checked: int = 0
    failures: dict[tuple[str, str, str, str | None], Failure] = field(default_factory=dict)
    unchecked: dict[tuple[str, str], Counter[str]] = field(default_factory=dict)  # operators, by cause and detail
    as_on_cpu: Counter[str] = field(default_factory=Counter)
    operators: set[str] = field(default_factory=set)
    _sensitive: dict[str, tuple[float, str]] = field(default_factory=dict)

    def add(self, record: Record, outcome: Outcome) -> None:
        self.operators.add(record.op)
        if outcome.state == "unchecked":
            self.unchecked.setdefault((outcome.cause, outcome.detail), Counter())[record.op] += 1
            return
        self.checked += 1
        if outcome.state == "failed":
            place = record.op, record.module, record.phase, record.source
            self.failures.setdefault(place, Failure(record, outcome)).calls += 1
        elif outcome.cause == "as_on_cpu":
            self.as_on_cpu[record.op] += 1
        if outcome.sensitivity > self._sensitive.get(record.op, (_WORTH_NAMING, ""))[0]:
            self._sensitive[record.op] = outcome.sensitivity, record.name

    @property
    def total(self) -> int:
        return self.checked + sum(counts.total() for counts in self.unchecked.values())

    def sensitive(self) -> list[dict[str, Any]]:
        """The calls that most amplify an error in their inputs, one for each operator."""
        found = sorted(self._sensitive.values(), reverse=True)[:_MOST_SENSITIVE]
        return [{"name": name, "sensitivity": sensitivity} for sensitivity, name in found]

    def gaps(self) -> list[str]:
        return [f"{', '.join(ops)}: {detail}" for (cause, detail), ops in self.unchecked.items() if cause in _GAPS]
