"""What the steps so far have left behind, for the comparison of the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from npu_probe.analysis.result import Culprit
from npu_probe.layouts.ports.weights import Link
from npu_probe.storage.records import Content


@dataclass
class Drift:
    """How far rounding has moved the state that outlives a step, on one pair of ranks. Errors are relative."""

    step: int | None = None  # the last one that was compared
    tensors: dict[str, float] = field(default_factory=dict)  # of each parameter and buffer, when last measured
    written: set[str] = field(default_factory=set)  # those whose changes were recorded, and judged
    gradients: dict[str, float] = field(default_factory=dict)  # the worst of each, which an optimizer's state keeps
    accumulated: dict[str, float] = field(default_factory=dict)  # the absolute error in each `.grad`
    modules: dict[str, float] = field(default_factory=dict)  # the worst inside each, which its cache may keep
    activations: float = 0.0  # the worst in any model's results
    state: float = 0.0  # the worst in any gradient
    scores: tuple[Content, Content] | None = None  # a model's last result, from which tokens may have been chosen
    flip: Culprit | None = None  # a choice outside the model that the last step made differently
    tokens: dict[str, Content] = field(
        default_factory=dict
    )  # by argument: the integers that a leader last gave its model
    has_own_tokens: bool = False  # a follower has sampled, or broken a tie, and its own text is another since
    links: Sequence[Link] = ()  # of a port's weights, from when they were still equal

    def copy(self) -> "Drift":
        tables = {name: table.copy() for name, table in vars(self).items() if isinstance(table, dict | set)}
        return replace(self, **tables)  # type: ignore[arg-type]
