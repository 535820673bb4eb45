"""What the judge decides: one outcome for each value, and a finding for each difference that it cannot explain."""

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_probe.analysis.distance import Distance
from npu_probe.storage.records import Content, Record, Value


class Kind(enum.Enum):
    """What became of a value."""

    EQUAL = "equal"
    WITHIN = "within"
    OVER = "over"
    UNCHECKED = "unchecked"


class Outcome(NamedTuple):
    """What the judge says of one pair of values, or of a value that only one run has."""

    kind: Kind
    why: str = ""  # the rule that allows it, or the reason that it is unchecked
    error: float = 0.0  # relative to the smaller of the two norms
    allowed: float = 0.0  # the largest error that would have been `within`

    @property
    def passed(self) -> bool:
        return self.kind in (Kind.EQUAL, Kind.WITHIN)


EQUAL = Outcome(Kind.EQUAL)
ONE_SIDED = Outcome(Kind.UNCHECKED, "only one run has it")
UNMEASURED = Outcome(Kind.UNCHECKED, "it was not measured in both runs")
DRAWN = "it follows from random numbers that were drawn outside the model"
NOISE = "nothing but rounding in both runs"  # the rule for a value that is zero in theory, or underflows
AFTER_FLIP = "it follows from a flipped choice"


def only_noise(error: float) -> Outcome:
    return Outcome(Kind.WITHIN, NOISE, error, math.inf)


class Evidence(enum.Enum):
    """What makes a difference a finding."""

    ERROR = enum.auto()  # it is larger than rounding explains
    SETTING = enum.auto()  # the two calls were given other numbers, strings or flags
    NARROWED = enum.auto()  # one run holds a buffer in a narrower dtype
    CHOICE = enum.auto()  # more integers differ than the error in their scores explains
    FLIP = enum.auto()  # rounding flipped a choice, which changed the run's result
    COLLECTIVE = enum.auto()
    BITS = enum.auto()  # equal bits were demanded
    UPDATE = enum.auto()
    PLAIN = enum.auto()  # a result that is no tensor
    WINDOW = enum.auto()  # a last view of other elements
    ABSENT = enum.auto()  # only one run has the value
    REPLICAS = enum.auto()  # ranks that should hold the same do not
    SLICE = enum.auto()  # the part of one rank is too far off, though the whole is not
    NORM = enum.auto()  # of shards that have no sketch together


class Doubt(enum.Enum):
    """Why a difference may be no fault. If it matters all the same, it is a gap."""

    WIDE = "rounding could explain so much there that a fault would pass"
    PADDING = "padded rows, whose values mean nothing, cannot be told from the others"
    REROUTED = "rounding has routed some tokens differently"
    UNSEEN = "the other run may have done the same where the recorder cannot see it"
    UNINITIALISED = "it may hold memory that was never written"
    UNREAD = "only a later step can show whether that matters"
    RANDOM = "the call draws random numbers that could not be followed"
    UNDERFLOW = "most of the gradients are too small for their dtype"
    ALL_FLIPPED = "there are too few choices to tell near ties from wrong ones"


@dataclass(eq=False)
class Finding:
    """A difference, and the target's call at which it showed."""

    record: Record
    value: Value | None  # the target's; None if only the reference has it
    other: Value | None
    distance: Distance
    input_error: float = 0.0  # the largest that was measured among what it was computed from
    allowed: float = 0.0
    at_input: bool = False  # the call was given the value, and did not make it
    evidence: Evidence = Evidence.ERROR
    certain: bool = False  # it needs no module's edge to confirm it, only some effect
    doubt: Doubt | None = None
    parameter: str | None = None
    detail: str = ""  # a sentence, where the judge knows more than the values show
    subject: Record | None = None  # the call to name, if that is not `record`; it may be the reference's
    time: int = 0  # its place in the run

    @property
    def values(self) -> tuple[Value, Value]:
        """The target's and the reference's, where both runs are known to have one."""
        assert self.value is not None and self.other is not None
        return self.value, self.other


@dataclass
class Judgement:
    """All that the judge says of one step."""

    outcomes: dict[tuple[Content | None, Content | None], Outcome] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)  # origins, earliest first
    doubts: list[Finding] = field(default_factory=list)  # differences that matter and could not be judged
    flips: list[Finding] = field(default_factory=list)  # outside every module, so a later step may be given them
    followed_flips: list[Finding] = field(default_factory=list)  # choices that a follower would have made otherwise
    added: dict[tuple[str, str], float] = field(default_factory=dict)  # by module and phase: the most that a call added
    padded: set[int | None] = field(default_factory=set)  # root calls in which padded rows have come to differ
    is_rerouted: bool = False  # rounding has flipped some choice
    plain: dict[Record, Outcome] = field(default_factory=dict)  # for the results of a call that are no tensors
    unsettled: dict[Record, None] = field(default_factory=dict)  # calls whose tensors would tell more
    # For each module call: the largest error that it could have added, and passed.
    resolutions: dict[tuple[str, int | None, str], float] = field(default_factory=dict)

    def outcome(self, value: Value | None, other: Value | None) -> Outcome:
        found = self.outcomes.get((value.content if value else None, other.content if other else None))
        return found or (UNMEASURED if value and other else ONE_SIDED)
