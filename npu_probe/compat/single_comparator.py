"""msprobe's SingleComparator: a workbook for each tag of two SingleSave folders."""

import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import click

from npu_probe.analysis.elementwise import measure
from npu_probe.analysis.tables.files import output_file, workbook
from npu_probe.analysis.tables.rows import Cell
from npu_probe.errors import ConfigError, DumpError
from npu_probe.interop.npy_files import describe_npy
from npu_probe.interop.single_files import PATTERN, Slot, file_name
from npu_probe.storage.format import ValueLine
from npu_probe.storage.records import Content
from npu_probe.storage.tensors import TensorSource

PathLike = str | os.PathLike[str]
Pairs = dict[Slot, tuple[Path | None, Path | None]]
COLUMNS = (
    *("step", "rank", "micro_step", "id", "shape1", "shape2", "equal_percent", "first_difference"),
    *("max_absolute_error", "max_relative_error", "within_0.1_percent", "within_1_percent", "remark"),
)
_NO_FIGURES: list[Cell] = [None] * 6


class SingleComparator:
    @classmethod
    def compare(
        cls, dir1: PathLike, dir2: PathLike, output_path: PathLike = "./msprobe_compare_output", num_processes: int = 8
    ) -> list[Path]:
        """Errors are relative to `dir2`. Returns the workbooks."""
        if type(num_processes) is not int or num_processes < 1:
            raise ConfigError(f"`num_processes` cannot be {num_processes!r}. Give a whole number from 1 up.")
        first, second = _files(dir1), _files(dir2)
        by_tag: dict[str, Pairs] = defaultdict(dict)
        for slot in sorted({*first, *second}, key=lambda each: each.order):
            by_tag[slot.tag][slot] = first.get(slot), second.get(slot)
        jobs = {Path(os.path.expanduser(output_path)) / file_name(tag, ".xlsx"): pairs for tag, pairs in by_tag.items()}
        with click.progressbar(_run(jobs, num_processes), len(jobs), "Comparing tags", file=sys.stderr) as finished:
            list(finished)
        return sorted(jobs)


def _files(folder: PathLike) -> dict[Slot, Path]:
    root = Path(os.path.expanduser(folder)).resolve()
    matches = (PATTERN.search(path.as_posix()) for path in (root / "data").rglob("*.npy"))
    if found := {Slot.of(match): Path(match.string) for match in matches if match}:
        return found
    raise DumpError(f"{folder} holds no values of SingleSave. Give the folder that was passed as dump_path.")


def _run(jobs: dict[Path, Pairs], processes: int) -> Iterator[None]:
    """Only by forking: a process that is spawned would run a script without a main guard again."""
    if min(processes, len(jobs)) == 1 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(_write, jobs, jobs.values())
        return
    with ProcessPoolExecutor(min(processes, len(jobs)), multiprocessing.get_context("fork")) as pool:
        for done in as_completed([pool.submit(_write, *job) for job in jobs.items()]):
            yield done.result()


def _write(path: Path, pairs: Pairs) -> None:
    with output_file(path) as file, workbook(file, COLUMNS) as write_row:
        for slot, files in pairs.items():
            key = int(slot.key) if slot.key and slot.key.isdecimal() else slot.key
            write_row([slot.step, slot.rank, slot.micro_step, key, *_compare(files)])


def _compare(files: tuple[Path | None, Path | None]) -> list[Cell]:
    try:
        a, b = (None if file is None else _content(file) for file in files)
    except DumpError as error:
        return [None, None, *_NO_FIGURES, str(error)]
    shapes: list[Cell] = [None if each is None else str(list(each.line.shape)) for each in (a, b)]
    if a is None or b is None:
        return [*shapes, *_NO_FIGURES, f"Only {'dir2' if a is None else 'dir1'} has it."]
    if shapes[0] != shapes[1]:
        return [*shapes, *_NO_FIGURES, "The shapes differ, so nothing was compared."]
    if (found := measure(a, b)) is None:
        return [*shapes, *_NO_FIGURES, "The elements cannot be read or compared."]
    shares = found.share_equal, found.share_within_thousandth, found.share_within_hundredth
    equal, *within = (100 * (share or 0) for share in shares)
    return [*shapes, equal, found.first_difference, found.max_abs_error, found.max_rel_error, *within, None]


def _content(path: Path) -> Content:
    stored = describe_npy(path)
    store = cast(TensorSource, SimpleNamespace(read=lambda *_: stored.read and stored.read()))
    return Content(ValueLine(0, stored.shape, stored.dtype, "", tensor=(0, "")), store)
