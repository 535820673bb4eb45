"""What `nan` and `ranks` return, and the sentences that they share."""

import math
import shlex
from dataclasses import dataclass, field
from typing import ClassVar

from npu_probe.analysis.result import Culprit, Result
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Record, Value


@dataclass(kw_only=True)
class Inspection(Result):
    """The result of a check of one dump. Its verdict is "clean", "inconclusive" or the word for its finding."""

    checked: int = 0
    path: list[str] = field(default_factory=list)  # from the first culprit to where it mattered

    def _has_checked(self) -> bool:
        return self.checked > 0


class NanInspection(Inspection):
    """The result of `nan`."""

    FOUND: ClassVar[str] = "nonfinite"


class RankInspection(Inspection):
    """The result of `ranks`."""

    FOUND: ClassVar[str] = "mismatch"


def culprit_at(record: Record, cause: str, detail: str, error: float = math.inf) -> Culprit:
    place = (record.name, record.module, record.op, record.phase, record.step, record.rank, record.source)
    return Culprit(*place, error, 0.0, cause, detail, record.code)


def record_again(flags: str = "") -> str:
    """The command that records a run with these flags."""
    return f"`npu-probe run -o NEW_DUMP {flags + ' ' if flags else ''}-- YOUR_COMMAND`"


def unmeasured_gap(what: str, record: Record, value: Value) -> str:
    """The gap for a value of this call that has no statistics: why, where, and how to get them."""
    place = f"step {record.step}, rank {record.rank}" + (f", {record.source}" if record.source else "")
    named = shlex.quote(record.module or record.op)
    remedy = record_again(f"--steps {record.step} --tensors {named}")
    return f"{what} was not measured ({place}): {value.reason or value.status}. Record with {remedy}."


def gaps_of(run: Run) -> list[str]:
    """What keeps any check of this dump from passing."""
    gaps = []
    if not run.complete:
        reasons = [warning for warning in run.warnings if "incomplete" in warning] or run.warnings
        gaps.append(f"The dump is incomplete. {' '.join(reasons[:1])} Record it again with {record_again()}.")
    if run.header().config.get("task") == "structure":
        gaps.append(f"The dump holds only structure. Record it with {record_again('--task statistics')}.")
    return gaps
