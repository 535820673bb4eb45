"""Compares the ranks of a step, here or in worker processes.

The workers are fresh interpreters that run `serve`. Those of `multiprocessing` would run the user's script again,
or be forks of a process that has threads and devices.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from npu_probe.analysis.align.view import view_of
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.step_comparison import StepResult, compare_step
from npu_probe.interop.loading import load
from npu_probe.storage.reader import Run

WORTHWHILE_BYTES = 16 * 2**20  # of records for each worker: about a second of work, twice what its start costs
_MOST_WORKERS = 8  # each holds a step of both runs
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from npu_probe.analysis.workers import serve; serve()"
_Task = tuple[bytes, bytes, dict[int, int]]  # the two dumps, and the pairs of ranks


class WorkerError(Exception):
    """A worker did not start, or did not answer."""


class Ranks:
    """Some pairs of ranks, compared in this process. Steps must come in order."""

    def __init__(self, target: Run, reference: Run, pairs: dict[int, int]) -> None:
        self._target, self._reference, self._pairs = target, reference, pairs
        self._drifts = {rank: Drift() for rank in pairs}

    def compare(self, step: int) -> Iterator[StepResult]:
        mine, theirs = self._target, self._reference
        for rank, other in self._pairs.items():
            if step in mine.steps_of(rank) and step in theirs.steps_of(other):
                compared = compare_step(view_of(mine, step, rank), view_of(theirs, step, other), self._drifts[rank])
                self._drifts[rank] = compared.drift
                yield compared.result


class Workers:
    """Like `Ranks`. Each worker keeps its ranks from step to step, because their drift carries over."""

    def __init__(self, target: Run, reference: Run, pairs: dict[int, int], count: int) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._command = [sys.executable, "-c", _PROGRAM, *(os.path.abspath(entry) for entry in sys.path)]
        self._tasks: list[_Task] = [
            (os.fsencode(target.path), os.fsencode(reference.path), dict(list(pairs.items())[index::count]))
            for index in range(count)
        ]

    def compare(self, step: int) -> Iterator[StepResult]:
        try:
            for task in self._tasks[len(self._processes) :]:
                pipe = subprocess.PIPE
                self._processes.append(
                    subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
                )
                _send(self._processes[-1].stdin, task)
            for process in self._processes:
                _send(process.stdin, step)
            results = [result for process in self._processes for result in _receive(process.stdout, list[StepResult])]
        except (OSError, EOFError, UnicodeError, msgspec.DecodeError) as error:
            raise WorkerError from error
        return iter(sorted(results, key=lambda result: result.rank))

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass


def worker_count(target: Run, reference: Run, ranks: int) -> int:
    """0 where workers would not pay for their start."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if min(ranks, cores) < 2 or not sys.executable:
        return 0
    size = sum(file.stat().st_size for run in (target, reference) for file in run.path.glob("*/records/*.jsonl"))
    count = min(ranks, cores, _MOST_WORKERS, size // WORTHWHILE_BYTES)
    return count if count > 1 else 0


def serve() -> None:
    target, reference, pairs = _receive(sys.stdin.buffer, _Task)
    runs = load(os.fsdecode(target)), load(os.fsdecode(reference))
    ranks, were_complete = Ranks(*runs, pairs), [run.complete for run in runs]
    with contextlib.suppress(EOFError):
        while True:
            results = list(ranks.compare(_receive(sys.stdin.buffer, int)))
            if [run.complete for run in runs] != were_complete:
                return  # damage found while reading: the caller starts over, so that its own runs know of it
            _send(sys.stdout.buffer, results)


def _send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe is not None
    data = msgspec.msgpack.encode(message, enc_hook=lambda number: number.item())  # NumPy's scalars
    pipe.write(len(data).to_bytes(8, "little") + data)
    pipe.flush()


def _receive(pipe: IO[bytes] | None, kind: Any) -> Any:
    assert pipe is not None
    size = int.from_bytes(pipe.read(8), "little")
    if not 0 < size < 2**32:
        raise EOFError
    return msgspec.msgpack.decode(pipe.read(size), type=kind)
