"""What a foreign format describes, and the `Run` that is made of it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from npu_probe.errors import DumpError
from npu_probe.interop.calls import Call, Remarks
from npu_probe.interop.dataflow import build_step
from npu_probe.storage.format import FORMAT_VERSION, Header
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Record
from npu_probe.summary.model import SUMMARY_VERSION

RANK_FOLDER = re.compile(r"/worldsize(\d+)_global_rank(\d+)(?=/)")
BY_NAME = "Calls are paired by their names in the graph, so both dumps should come from the same model code."

T = TypeVar("T")


@dataclass
class ForeignProcess(Generic[T]):
    header: Header
    starts: Mapping[int, T]  # what `describe` needs for each step, such as its files
    describe: Callable[[T, Remarks], Iterable[Call]]
    warnings: list[str]
    complete: bool = True
    _said: set[str] = field(default_factory=set)

    def read_step(self, step: int, rank: int) -> list[Record]:
        return build_step(self.describe(self.starts[step], self), step, rank, self)

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.warnings.append(message)

    def damaged(self, problem: str) -> None:
        self.complete = False
        self.note(f"The dump is incomplete. {problem}")


def make_run(
    folder: Path,
    title: str,
    steps_of_ranks: Mapping[int, Mapping[int, T]],
    describe: Callable[[T, Remarks], Iterable[Call]],
    limits: Iterable[str],
    world_size: int = 0,
    config: Mapping[str, Any] | None = None,
) -> Run:
    """`describe` lists a step's calls in order of completion. `limits` say what the format cannot show."""
    processes: dict[int, ForeignProcess[Any]] = {}
    for rank, steps in steps_of_ranks.items():
        header = Header(title, FORMAT_VERSION, SUMMARY_VERSION, "", rank, max(world_size, len(steps_of_ranks)))
        header.config = dict(config or {})
        processes[rank] = ForeignProcess(header, steps, describe, list(limits))
    return Run(folder, processes, [rank for rank in range(min(world_size, 2**20)) if rank not in processes])


def rank_of(path: str, default: int = 0) -> int:
    """From torchair's `worldsize<W>_global_rank<R>` folder."""
    found = RANK_FOLDER.findall(path)
    return int(found[-1][1]) if found else default


def world_size_in(folder: Path, matches: Iterable[re.Match[str]]) -> int:
    """0 if the folder is that of one rank, or does not tell."""
    start = len(folder.resolve().as_posix())
    return max((int(size) for match in matches for size, _ in RANK_FOLDER.findall(match.string, start)), default=0)


def renumbering(graphs: Iterable[str]) -> dict[str, str]:
    """A process numbers all its graphs in one series, so its second dump does not start at `graph_1`."""
    numbers = {graph: int(graph[6:]) for graph in graphs if re.fullmatch(r"graph_\d+", graph)}
    shift = min(numbers.values(), default=1) - 1
    return {graph: f"graph_{numbers[graph] - shift}" for graph in sorted(numbers, key=numbers.__getitem__) if shift}


def renumbering_notes(names: Mapping[str, str]) -> list[str]:
    return [f"Graphs are counted from 1, so {old} is called {new}." for old, new in names.items()][:1]


def claim(places: dict[Any, str], key: object, place: str) -> None:
    """Vendors write a second run into the folder of the first."""
    if places.setdefault(key, place) != place:
        raise DumpError(
            f"{places[key]} and {place} are the same call from two runs. "
            "Open the folder of one run, or dump again into an empty folder."
        )
