"""Opens a dump."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from npu_probe.config.values import numbers
from npu_probe.errors import DumpError
from npu_probe.storage.folder import FOLDER_PATTERN, process_folders
from npu_probe.storage.format import HEADER_FILE, Alert, Header, WatchEntry
from npu_probe.storage.process import ProcessDump
from npu_probe.storage.records import Record

_MOST_NAMED_RANKS = 32


class Process(Protocol):
    """What one process has left, in any format. Reading a step may add warnings, and find it incomplete."""

    header: Header

    @property
    def complete(self) -> bool: ...

    @property
    def warnings(self) -> list[str]: ...

    @property
    def starts(self) -> Collection[int]:
        """The numbers of its steps."""

    def read_step(self, step: int, rank: int) -> list[Record]: ...


class Run:
    """A recorded run. Steps are read when they are asked for, one at a time."""

    def __init__(self, path: Path, processes: Mapping[int, Process], absent_ranks: list[int]) -> None:
        self.path = path
        self._processes = processes
        self._absent_ranks = absent_ranks
        self.is_as_written = True  # so loading its path gives the same

    def with_processes(self, processes: Mapping[int, Process]) -> "Run":
        """The same run, seen through other processes than those that wrote it."""
        run = Run(self.path, processes, self._absent_ranks)
        run.is_as_written = False
        return run

    @property
    def ranks(self) -> list[int]:
        return sorted(self._processes)

    @property
    def steps(self) -> list[int]:
        return sorted({step for process in self._processes.values() for step in process.starts})

    @property
    def complete(self) -> bool:
        """False after a crash, a full disk or a spent budget, or if files are missing or damaged."""
        return not self._absent_ranks and all(process.complete for process in self._processes.values())

    @property
    def warnings(self) -> list[str]:
        """Everything that was skipped, and why."""
        found = [warning for rank in self.ranks for warning in self._processes[rank].warnings]
        if self._absent_ranks:
            named, others = self._absent_ranks[:_MOST_NAMED_RANKS], len(self._absent_ranks) - _MOST_NAMED_RANKS
            more = f" and {others:,} more" if others > 0 else ""
            found.append(f"{self.path} is incomplete: it has no folder for ranks {named}{more}.")
        return list(dict.fromkeys(found))

    @property
    def alerts(self) -> list[Alert]:
        """What the monitor found, by step. Within a step, origins come before what other ranks inherited."""
        ours = (process for process in self._processes.values() if isinstance(process, ProcessDump))
        found = (alert for process in ours for alert in process.alerts)
        return sorted(found, key=lambda alert: (alert.step, alert.inherited, alert.rank))

    @property
    def watched(self) -> list[tuple[int, WatchEntry]]:
        """The rank and step of each record of a watch, by step."""
        ours = ((rank, each) for rank, each in sorted(self._processes.items()) if isinstance(each, ProcessDump))
        return sorted(((rank, entry) for rank, each in ours for entry in each.watched), key=lambda pair: pair[1].step)

    def header(self, rank: int | None = None) -> Header:
        """The configuration, library versions, device and numerics flags of a rank; by default the first."""
        return self._processes[self.ranks[0] if rank is None else rank].header

    def process(self, rank: int) -> Process:
        return self._processes[rank]

    def steps_of(self, rank: int) -> list[int]:
        return sorted(self._processes[rank].starts) if rank in self._processes else []

    def records(self, step: int | None = None, rank: int | None = None) -> Iterator[Record]:
        """By step, then by rank, then in order of completion."""
        for number in self.steps if step is None else [step]:
            for each, process in sorted(self._processes.items()):
                if rank in (None, each) and number in process.starts:
                    yield from process.read_step(number, each)

    def __repr__(self) -> str:
        return f"<Run {self.path} ranks={self.ranks} steps={len(self.steps)} complete={self.complete}>"


def load(path: str | os.PathLike[str]) -> Run:
    """Open a dump in our own format. `npu_probe.load` opens the others too."""
    dump = Path(os.path.expanduser(path))
    if not dump.is_dir():
        problem = "is a file, and a dump is a folder" if dump.exists() else "does not exist"
        raise DumpError(f"{dump} {problem}. Give the folder that was passed as dump_path.")
    try:
        folders = process_folders(dump)
    except OSError as error:
        raise DumpError(f"Cannot read {dump}: {error.strerror}. Check its permissions.") from None
    if not folders and (dump / HEADER_FILE).exists():
        process = ProcessDump(dump)
        return Run(dump, {process.header.rank or 0: process}, [])
    if not folders:
        raise DumpError(f"{dump} is not an npu_probe dump: it has no rank folder. Give the folder passed as dump_path.")
    processes = [ProcessDump(folder) for folder in folders]
    _refuse_mixed_runs(processes)
    by_rank = _number(processes)
    return Run(dump, by_rank, [rank for rank in _expected_ranks(processes[-1]) if rank not in by_rank])


def _expected_ranks(process: ProcessDump) -> list[int]:
    header = process.header
    try:
        wanted = numbers(header.config.get("ranks") or "all")
    except ValueError:
        raise DumpError(f"{process.folder / HEADER_FILE} has a damaged `ranks`. Copy the dump again.") from None
    return [] if header.rank is None else wanted.below(header.world_size)


def _refuse_mixed_runs(processes: list[ProcessDump]) -> None:
    first = max(processes, key=lambda each: bool(each.header.launch_id))
    for process in processes:
        misplaced = process.header.rank is not None and process.folder.name != f"rank{process.header.rank}"
        if misplaced or not process.header.is_same_run(first.header):
            raise DumpError(
                f"{process.folder} is not from the same run as the rest of {first.folder.parent}. "
                "Remove the folders that are left from another run, or open one rank's folder."
            )


def _number(processes: list[ProcessDump]) -> dict[int, ProcessDump]:
    """Processes with no rank of their own are numbered after the ranks."""
    first_free = max((p.header.world_size for p in processes if p.header.rank is not None), default=0)
    numbered = {}
    for process in processes:
        kind, number = FOLDER_PATTERN.findall(process.folder.name)[0]
        numbered[int(number) + (first_free if kind == "proc" else 0)] = process
    return numbered
