"""What every judging command returns, and the one rule for a pass."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from npu_probe.analysis.verdict import format_html, format_result
from npu_probe.storage.records import Record


@dataclass(frozen=True)
class Extent:
    """The indices of one dimension that hold an error."""

    name: str  # such as "dim 2"; "sequence" and "position" where runs were aligned by their tokens
    size: int
    ranges: tuple[tuple[int, int], ...] | None = None  # the first and last index of each; None if the dumps do not tell
    count: int = 0  # of wrong indices, which is less than the ranges hold if they were too many to list

    @property
    def is_part(self) -> bool:
        """Whether some indices are known to be right."""
        return 0 < self.count < self.size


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
    parameter: str | None = None  # the one whose value, gradient or update is wrong
    sequence: int | None = None  # of the first wrong token, as the target has its sequences in order
    position: int | None = None  # of that token in its sequence, without padding
    where: tuple[Extent, ...] | None = None  # for each dimension of `tensor`; None if the dumps do not tell
    tensor: str | None = None  # the name of a parameter, or the path of an input or a result
    tensor_call: str | None = None  # the name of the call that has it, which may be a later one


def culprit_at(record: Record, cause: str, detail: str, error: float = math.inf) -> Culprit:
    place = (record.name, record.module, record.op, record.phase, record.step, record.rank, record.source)
    return Culprit(*place, error, 0.0, cause, detail, record.code)


@dataclass(frozen=True)
class Resolution:
    """The smallest relative error that one module could have added and not have passed."""

    typical: float = math.inf  # the median over the module calls
    worst: float = math.inf  # infinite if a module's own results could not be compared
    where: str = ""  # the module and phase of the worst; for an update, its parameter
    by_phase: dict[str, float] = field(default_factory=dict)  # the worst in "forward", "backward" and "optimizer"


@dataclass(frozen=True)
class Ranked:
    """The largest relative error that a call of a module has added to what it was given, in one phase."""

    module: str
    phase: str
    error: float
    sqnr: float  # the same as a signal-to-noise ratio, in dB


@dataclass(frozen=True)
class TokenScore:
    """The log-probability that each run gives to a token, from the tokens before it."""

    step: int
    sequence: int
    position: int
    token: int
    target: float
    reference: float

    @property
    def difference(self) -> float:
        return 0.0 if self.target == self.reference else self.target - self.reference


@dataclass(frozen=True)
class LogProbabilities:
    """How far the runs are apart in them. `mean` and `max` are of the absolute differences."""

    mean: float
    max: float
    tokens: list[TokenScore] = field(repr=False)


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


@dataclass(kw_only=True)
class Result:
    """The answer of `compare`, `nan`, `ranks` or `replay`. Each adds fields of its own, and none its own rule."""

    FOUND: ClassVar[str] = "diverged"  # the verdict if there is a culprit

    culprits: list[Culprit] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what stands in the way of a pass
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether something was checked, nothing was found, and nothing that matters was left out."""
        return self._has_checked() and not self.culprits and not self.gaps

    @property
    def verdict(self) -> str:
        return self._word_for_pass() if self.passed else self.FOUND if self.culprits else "inconclusive"

    def _has_checked(self) -> bool:
        raise NotImplementedError

    def _word_for_pass(self) -> str:
        return "clean"

    def as_json(self) -> dict[str, Any]:
        """The fields, for strict JSON. That has no infinity, so such an error is the string "inf"."""

        def strict(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: strict(each) for key, each in value.items()}
            return str(value) if isinstance(value, float) and not math.isfinite(value) else value

        return {"verdict": self.verdict, **dataclasses.asdict(self, dict_factory=lambda pairs: strict(dict(pairs)))}


@dataclass(kw_only=True)
class Comparison(Result):
    """The result of `compare`. Its verdict is "identical", "rounding", "diverged" or "inconclusive"."""

    coverage: Coverage = field(default_factory=Coverage)
    resolution: Resolution = field(default_factory=Resolution)
    ranking: list[Ranked] = field(default_factory=list, repr=False)  # the largest error first
    logprobs: LogProbabilities | None = None  # where tokens were matched, and both runs have logits
    followed: bool = False  # one run took over the other's values at the edges of modules
    # The modules that were paired though they have other names, as `map` takes them.
    map: dict[str, str | list[str]] = field(default_factory=dict, repr=False)
    same_bits: bool = True  # of all values that were compared
    largest_error: float = 0.0  # among the results of root calls, or of all calls if those have no records
    # For "target" and "reference": the options of a capture that would settle what statistics leave open.
    recapture: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __str__(self) -> str:
        return format_result(self)

    def _repr_html_(self) -> str:
        return format_html(self)

    def rows(self) -> list[dict[str, Any]]:
        """The ranking as plain dicts, for `pandas.DataFrame`. `cause` is that of a culprit, and else None."""
        causes = {(culprit.module, culprit.phase): culprit.cause for culprit in self.culprits}
        return [vars(each) | {"cause": causes.get((each.module, each.phase))} for each in self.ranking]

    def _has_checked(self) -> bool:
        return self.coverage.judged > 0

    def _word_for_pass(self) -> str:
        return "identical" if self.same_bits else "rounding"

    def as_json(self) -> dict[str, Any]:
        data = super().as_json()
        data["coverage"] |= {"uncovered": self.coverage.uncovered, "fraction": self.coverage.fraction}
        return data
