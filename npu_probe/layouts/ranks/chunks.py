"""Splits the ranks of an interleaved pipeline, each of which holds several chunks of the model, into one for each."""

import re
from collections import defaultdict
from collections.abc import Mapping

from npu_probe.layouts.copies import copy_of
from npu_probe.storage.records import Record, Value

_FURTHER_MODEL = re.compile(r"[^.]*#(\d+)(?:\.|$)")  # how the paths in a process's second model begin


def by_chunk(steps: Mapping[int, list[Record]]) -> dict[int, list[Record]]:
    """Each chunk's records, as if it were its rank's only model. Chunk `c` of rank `r` is under `c * ranks + r`.

    It changes the records, so they must have been read for this alone.
    """
    ranks, chunks = max(steps) + 1, defaultdict[int, list[Record]](list)
    for rank, records in steps.items():
        numbers = {_split(record.module)[0] for record in records}
        for record in records:
            if record.phase != "optimizer":
                chunks[_split(record.module)[0] * ranks + rank].append(record)
                continue
            for number in numbers:
                share = copy_of(record)
                share.inputs, share.outputs = (
                    [value for value in side if _split(value.path)[0] == number]
                    for side in (record.inputs, record.outputs)
                )
                chunks[number * ranks + rank].append(share)
    for records in chunks.values():
        _as_only_model(records)
    return dict(sorted(chunks.items()))


def has_chunks(steps: Mapping[int, list[Record]]) -> bool:
    return any(record.parent is None and _split(record.module)[0] for records in steps.values() for record in records)


def _split(path: str) -> tuple[int, str]:
    found = _FURTHER_MODEL.match(path)
    return (0, path) if found is None else (int(found[1]), path[found.end() :])


def _as_only_model(records: list[Record]) -> None:
    roots = {root: number for number, root in enumerate(sorted({r.root or 0 for r in records if r.call is not None}))}
    for record in records:
        module = _split(record.module)[1]
        record.name = record.name.replace(record.module, module, 1).removeprefix(":")
        record.module = record.line.module = module
        record.line.root = roots.get(record.root or 0, record.root)
        for side in (record.inputs, record.outputs):
            side[:] = [Value(_split(v.path)[1], v.content, v.role, v.written) for v in side]
            for line in (value.content.line for value in side if value.name):
                line.name = line.name and _split(line.name)[1]
