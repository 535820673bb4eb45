"""What `nan` and `ranks` return, and the sentences that they share."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from npu_probe.analysis.result import Culprit, Result
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.metrics import Metric
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record
from npu_probe.summary.model import SKETCH_FLOOR

_MOST_GAPS = 3


@dataclass(kw_only=True)
class Inspection(Result):
    """The result of a check of one dump. Its verdict is "clean", "inconclusive" or the word for its finding."""

    checked: int = 0
    path: list[str] = field(default_factory=list)  # from the first culprit to where it mattered

    def _has_checked(self) -> bool:
        return self.checked > 0

    def add_gap(self, gap: str) -> None:
        """Keep the first few: a value that was not measured in one step is not measured in the next either."""
        if len(self.gaps) < _MOST_GAPS and gap not in self.gaps:
            self.gaps.append(gap)


class NanInspection(Inspection):
    """The result of `nan`."""

    FOUND: ClassVar[str] = "nonfinite"


@dataclass(kw_only=True)
class RankInspection(Inspection):
    """The result of `ranks`."""

    FOUND: ClassVar[str] = "mismatch"

    compared: list[str] = field(default_factory=list)  # the kinds of value that were, such as "gradients"

    def count(self, kind: str, number: int = 1) -> None:
        """Count values of this kind that were compared between ranks."""
        self.checked += number
        if number and kind not in self.compared:
            self.compared.append(kind)


def culprit_at(record: Record, cause: str, detail: str, error: float = math.inf) -> Culprit:
    place = (record.name, record.module, record.op, record.phase, record.step, record.rank, record.source)
    return Culprit(*place, error, 0.0, cause, detail, record.code)


def record_again(flags: str = "") -> str:
    """The command that records a run with these flags."""
    return f"`npu-probe run -o NEW_DUMP {flags + ' ' if flags else ''}-- YOUR_COMMAND`"


NOTHING_MEASURED = f"The dump holds no measured value. Record it with {record_again('--steps all')}."


def unmeasured_gap(what: str, call: Culprit, content: Content) -> str:
    """The gap for a value of this call that has no statistics: where, why, and how to get them."""
    place = f"step {call.step}, rank {call.rank}" + (f", {call.source}" if call.source else "")
    reason = content.line.reason or content.summary.reason or f"its status is {content.line.status}"
    # Eight bytes cover any real dtype. What cannot be read as a whole may yet show in the operators that made it.
    flag = f"--max-tensor-bytes {8 * content.size}" if "max_tensor_bytes" in reason else "--level mix"
    return f"{what} was not measured ({place}): {reason}. Record with {record_again(f'--steps {call.step} {flag}')}."


def unmeasured_metric_gap(metric: Metric, step: int, rank: int) -> str:
    """The same for a monitored run, which has no source lines."""
    flags = f"--steps {step}"
    return f"{metric.name} was not measured (step {step}, rank {rank}). Capture that step with {record_again(flags)}."


def ranks_gaps(run: Run) -> list[str]:
    """What keeps `ranks` from passing on this dump, whatever it holds."""
    alone = f"The dump holds one rank. Give the whole dump's folder, or record with {record_again('--ranks all')}."
    return gaps_of(run) + [alone] * (len(run.ranks) < 2)


def after_update(differs: str, gradient_agrees: bool) -> str:
    """The sentence for a value that differs between ranks after an update."""
    if gradient_agrees:
        return f"{differs} after the update, though its gradient did not."
    return f"{differs} after the update. Its gradient was not compared, so the difference may come from there."


def replica_allowance(dtype: str) -> float:
    """The relative error between two replicas that passes. Ranks that each compute one may differ in the last bit."""
    return max(UNITS.get(dtype, 0.0) / 4, 2 * SKETCH_FLOOR)


def gaps_of(run: Run) -> list[str]:
    """What keeps any check of this dump from passing."""
    gaps = []
    if not run.complete:
        reasons = [warning for warning in run.warnings if "incomplete" in warning] or run.warnings
        gaps.append(f"The dump is incomplete. {' '.join(reasons[:1])} Record it again with {record_again()}.")
    if run.header().config.get("task") == "structure":
        gaps.append(f"The dump holds only structure. Record it with {record_again('--task statistics')}.")
    return gaps
