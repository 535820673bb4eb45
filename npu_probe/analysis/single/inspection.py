"""What a check of one dump returns."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from npu_probe.analysis.result import Culprit
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Record


@dataclass
class Inspection:
    finding: str  # the verdict if there is a culprit
    culprits: list[Culprit] = field(default_factory=list)
    checked: int = 0
    path: list[str] = field(default_factory=list)  # from the first culprit to where it mattered
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return self.finding if self.culprits else "inconclusive" if self.gaps else "clean"

    def as_json(self) -> dict[str, Any]:
        def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs if k != "finding"
            }

        return {"verdict": self.verdict, **dataclasses.asdict(self, dict_factory=fields)}


def culprit_at(record: Record, cause: str, detail: str, error: float = math.inf) -> Culprit:
    place = (record.name, record.module, record.op, record.phase, record.step, record.rank, record.source)
    return Culprit(*place, error, 0.0, cause, detail, record.code)


def gaps_of(run: Run) -> list[str]:
    """What keeps any check of this dump from passing."""
    gaps = []
    if not run.complete:
        gaps.append(f"The dump is not whole. {' '.join(run.warnings[:1])}")
    if run.header().config.get("task") == "structure":
        gaps.append("The dump holds only structure. Record it with task='statistics'.")
    return gaps
