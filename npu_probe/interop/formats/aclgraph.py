"""The dumps of torchair's reduce-overhead mode and of npugraph_ex: a .pt file for each node's result."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_probe.errors import DumpError
from npu_probe.interop.calls import Call, Remarks, lost, unknown_inputs
from npu_probe.interop.foreign import BY_NAME, claim, make_run, rank_of, world_size_in
from npu_probe.interop.pt_files import describe_pt
from npu_probe.storage.reader import Run

TITLE = "aclgraph dump"
PATTERN = re.compile(r"/worldsize\d+_global_rank\d+/(?P<node>\w+?)(?:_device_\d+)?_(?P<call>\d+)\.pt$")
_LIMITS = (
    "An aclgraph dump holds each node's result, but not its inputs, arguments, module or source line. So a result is "
    "judged against the largest error before it, and a small fault after a large rounding error can be missed.",
    "The order of calls is that of the files' modification times, so neighbours can be swapped. "
    "Copy the dump with `cp -p` or `rsync -t`.",
    "A step counts the saves under one node's name. Graphs share such names, so with several a step mixes them.",
    BY_NAME,
)
_GRAPH_INPUT = re.compile(r"arg\d+_\d+|(primals|tangents)_\d+")


def open_dump(folder: Path, matches: list[re.Match[str]]) -> Run:
    files: dict[int, dict[int, dict[str, Path]]] = defaultdict(lambda: defaultdict(dict))
    places: dict[Any, str] = {}
    for match in matches:
        rank, step = rank_of(match.string), int(match["call"])
        claim(places, (rank, step, match["node"]), match.string)
        files[rank][step][match["node"]] = Path(match.string)
    return make_run(folder, TITLE, files, _describe, _LIMITS, world_size_in(folder, matches))


def _describe(files: dict[str, Path], remarks: Remarks) -> Iterator[Call]:
    def order(node: str) -> tuple[bool, int, int]:
        status = os.lstat(files[node])  # within one tick of the clock, inodes mostly rise
        return not _GRAPH_INPUT.fullmatch(node), status.st_mtime_ns, status.st_ino

    for node in sorted(files, key=order):
        try:
            tensors = describe_pt(files[node])
        except DumpError as error:
            tensors = [lost(error, remarks)]
        outputs = {f"output.{n}": each for n, each in enumerate(tensors)}
        if _GRAPH_INPUT.fullmatch(node):
            yield Call(node, node, "placeholder", {f"input.{n}": each for n, each in enumerate(tensors)}, outputs)
        else:
            yield Call(node, node, re.sub(r"_\d+$", "", node).strip("_"), unknown_inputs(), outputs)
