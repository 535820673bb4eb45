"""Reads one step of all ranks, and merges it into the records of one process. Their values stay `Scattered`."""

from typing import NamedTuple

from npu_probe.layouts.ranks.calls import merge_stage
from npu_probe.layouts.ranks.chunks import by_chunk, has_chunks
from npu_probe.layouts.ranks.masters import with_named_masters
from npu_probe.layouts.ranks.mesh import Stage, infer_stages
from npu_probe.layouts.ranks.pipeline import chain
from npu_probe.storage import format as fmt
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Record


class MergedStep(NamedTuple):
    records: list[Record]
    stages: list[Stage]
    gaps: list[str]


def is_whole_job(run: Run) -> bool:
    """Whether the dump is a capture with one folder for each rank of its job, and no other."""
    header = run.header()
    is_capture = header.format == fmt.FORMAT_NAME and not header.config.get("monitor")
    return is_capture and run.ranks == list(range(header.world_size))


def without_operators(run: Run, step: int, rank: int) -> list[Record]:
    return [record for record in run.records(step, rank) if record.line.kind != "op"]


def merge_step(run: Run, step: int) -> MergedStep:
    """Reads the ranks one after the other, and keeps only the records of their modules. It reads no tensor."""
    steps, marks = _read(run, step)
    if not steps:
        return MergedStep([], [], [])
    gaps = [f"Rank {rank} of {run.path} has no module calls in step {step}." for rank in run.ranks if rank not in steps]
    stages = infer_stages(steps)
    if len(stages) > 1 and has_chunks(steps):
        chunks = by_chunk(_read(run, step)[0])
        interleaved, ranks = infer_stages(chunks), max(steps) + 1
        if len(interleaved) > len(stages) and interleaved[-1].is_fed:
            merged = [
                merge_stage(stage.on(ranks), {n % ranks: chunks[n] for n in stage.ranks}) for stage in interleaved
            ]
            return MergedStep([*chain(merged, gaps), *marks], interleaved, gaps[:1])
    merged = [merge_stage(stage, steps) for stage in stages]
    records = merged[0] if len(merged) == 1 else chain(merged, gaps)
    return MergedStep([*records, *marks], stages, gaps[:1])


def _read(run: Run, step: int) -> tuple[dict[int, list[Record]], list[Record]]:
    """The calls of each rank that has any, and the marks of all."""
    steps, marks = {}, list[Record]()
    for rank in run.ranks:
        records = without_operators(run, step, rank)
        marks += filter(_is_mark, records)
        if calls := [record for record in records if not _is_mark(record)]:
            steps[rank] = with_named_masters(calls)
    return steps, marks


def _is_mark(record: Record) -> bool:
    return fmt.WATCH in record.line.flags or fmt.FOLLOWING in record.line.flags
