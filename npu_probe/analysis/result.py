"""What a comparison returns."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Culprit:
    """A call at which a difference begins. Errors are relative L2 errors, infinite where there is no such measure."""

    name: str
    module: str
    op: str
    phase: str
    step: int
    rank: int
    source: str | None
    error: float
    input_error: float
    cause: str
    detail: str
    code: str = ""  # the text of the source line


@dataclass
class Coverage:
    """Counts of records, over both runs."""

    total: int = 0
    paired: int = 0
    judged: int = 0  # paired, and their results compared
    covered: int = 0  # not judged themselves, but their module or their consumers were
    uncovered_examples: list[str] = field(default_factory=list)
    unseen: int = 0  # not checked, because a compiled dump cannot hold them or their partners
    unseen_examples: list[str] = field(default_factory=list)

    @property
    def uncovered(self) -> int:
        return self.total - self.judged - self.covered - self.unseen

    @property
    def fraction(self) -> float:
        """The share that was judged or covered."""
        return (self.judged + self.covered) / self.total if self.total else 0.0

    def __float__(self) -> float:
        return self.fraction

    def add(self, other: "Coverage") -> None:
        self.total += other.total
        self.paired += other.paired
        self.judged += other.judged
        self.covered += other.covered
        self.unseen += other.unseen
        self.unseen_examples = (self.unseen_examples + other.unseen_examples)[:3]
        self.uncovered_examples = (self.uncovered_examples + other.uncovered_examples)[:3]


@dataclass
class Result:
    verdict: str  # "identical", "rounding", "diverged" or "inconclusive"
    culprits: list[Culprit]
    coverage: Coverage
    largest_error: float = 0.0  # among the results of root calls, or of all calls if those have no records
    gaps: list[str] = field(default_factory=list)  # what stands in the way of a pass
    notes: list[str] = field(default_factory=list)
    # For "target" and "reference": the options of a capture that would settle what statistics leave open.
    recapture: dict[str, dict[str, Any]] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """Strict JSON has no infinity, so such an error is the string "inf"."""

        def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs}

        data = dataclasses.asdict(self, dict_factory=fields)
        data["coverage"] |= {"uncovered": self.coverage.uncovered, "fraction": self.coverage.fraction}
        return data
