"""Joins the steps of a run that make up one batch, as the steps of a generation or of gradient accumulation do."""

from collections.abc import Iterator

from npu_probe.storage.format import Header
from npu_probe.storage.reader import Process, Run
from npu_probe.storage.records import Record


def stretches(run: Run, rank: int) -> Iterator[tuple[list[int], list[Record]]]:
    """The steps up to each update of an optimizer, and up to the end, with their records."""
    steps: list[int] = []
    records: list[Record] = []
    for step in run.steps_of(rank):
        own = list(run.records(step, rank))
        steps, records = [*steps, step], records + own
        if any(record.line.phase == "optimizer" for record in own):
            yield steps, records
            steps, records = [], []
    if steps:
        yield steps, records


class JoinedSteps:
    """A process whose steps are groups of another's. The records keep their own step."""

    def __init__(self, process: Process, groups: dict[int, list[int]]) -> None:
        self._process, self.starts = process, groups
        self.header: Header = process.header

    @property
    def complete(self) -> bool:
        return self._process.complete

    @property
    def warnings(self) -> list[str]:
        return self._process.warnings

    def read_step(self, step: int, rank: int) -> list[Record]:
        return [record for each in self.starts[step] for record in self._process.read_step(each, rank)]
