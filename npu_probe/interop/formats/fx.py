"""torchair's and npugraph_ex's FX dumps: a .npy file for each argument and result of each node."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npu_probe.errors import DumpError
from npu_probe.interop.calls import Call, Remarks, lost
from npu_probe.interop.foreign import BY_NAME, claim, make_run, rank_of, renumbering, renumbering_notes, world_size_in
from npu_probe.interop.npy_files import describe_npy, read_header, read_small
from npu_probe.interop.schemas import parameters
from npu_probe.storage.format import encode_float
from npu_probe.storage.reader import Run

TITLE = "FX dump"
PATTERN = re.compile(
    r"/(?P<outer>[^/]+)/(?P<inner>[^/]+)/(?P<node>\w+)-(?P<target>[^/]+)"
    r"\.(?P<side>INPUT|OUTPUT)\.(?P<index>\d+(?:\.\d+)?)\.(?P<time>\d{20})\.npy$"
)
_LIMITS = (
    "An FX dump has no modules, source lines, keyword arguments or phases, and leaves out operators that have no "
    "GE converter. Step N holds call N of each graph.",
    "An FX dump stores bfloat16 as float32. A step whose results mostly fit bfloat16 is judged at that precision.",
    BY_NAME,
)
_LONGEST_ARGUMENT = 4096  # bytes


class _File(NamedTuple):
    time: str
    graph: str
    node: str
    target: str
    side: str
    place: tuple[int, ...]
    path: Path


def open_dump(folder: Path, matches: list[re.Match[str]]) -> Run:
    files: dict[int, dict[int, list[_File]]] = defaultdict(lambda: defaultdict(list))
    graphs: dict[tuple[int, int], list[str]] = defaultdict(list)
    places: dict[Any, str] = {}
    renamed = renumbering(match["outer"] for match in matches)
    for match in sorted(matches, key=lambda match: match["time"]):
        rank, outer, inner = rank_of(match.string), match["outer"], match["inner"]
        graph, step = (renamed.get(outer, outer), int(inner)) if inner.isdecimal() else ("graph_1", 0)
        if outer.isdecimal() and inner.startswith("gm_"):  # torch_npu 2.6: data_dump/<call from 1>/gm_<time>_dump
            graph, step = inner, max(0, int(outer) - 1)
        if graph.startswith("gm_"):  # named by the time, which no other run shares
            known = graphs[rank, step if inner.startswith("gm_") else 0]
            known += [] if graph in known else [graph]
            graph = f"graph_{known.index(graph) + 1}"
        index = tuple(map(int, match["index"].split(".")))
        claim(places, (rank, step, graph, match["node"], match["side"], index), match.string)
        file = _File(match["time"], graph, match["node"], match["target"], match["side"], index, Path(match.string))
        files[rank][step].append(file)
    limits = [*_LIMITS, *renumbering_notes(renamed)]
    return make_run(folder, TITLE, files, _describe, limits, world_size_in(folder, matches))


def _describe(files: list[_File], remarks: Remarks) -> Iterator[Call]:
    nodes: dict[tuple[str, str], list[_File]] = defaultdict(list)
    for file in sorted(files):
        nodes[f"{file.graph}.{file.node}", file.target].append(file)
    made: set[bytes] = set()  # the 0-d results so far, which tell such a tensor from a Python number
    for (node, target), members in nodes.items():
        call = Call(f"{node}:{target}", node, target)
        for file in members:
            _add(call, file, made, remarks)
        if members[-1].side != "OUTPUT":
            remarks.damaged(f"{call.name} in {members[0].path.parent} has no result: the run may have died there.")
        yield call


def _add(call: Call, file: _File, made: set[bytes], remarks: Remarks) -> None:
    position, known = file.place[0], parameters(file.target)
    name, takes_tensors = known[position] if position < len(known) else (f"args.{position}", True)
    is_result = file.side == "OUTPUT"
    path = ".".join(map(str, ("output", *file.place) if is_result else (name, *file.place[1:])))
    ports = call.outputs if is_result else call.inputs
    try:
        header = read_header(file.path)
        size = math.prod(header.shape) * header.dtype.itemsize
        small = None if header.dtype.hasobject or size > _LONGEST_ARGUMENT else read_small(file.path)
    except DumpError as error:
        ports[path] = lost(error, remarks)
        return
    is_number = small is not None and not header.shape and header.dtype.name in ("float64", "int64", "bool")
    if is_result and is_number and small is not None:
        made.add(small.tobytes())
    if header.dtype.kind not in "biufc":  # None, a dtype or a device, as a pickle; or text
        if not is_result:
            call.arguments[path] = "<object>" if small is None else str(small)[:200]
    elif small is not None and not is_result and (not takes_tensors or (is_number and small.tobytes() not in made)):
        call.arguments[path] = _plain(small.tolist())
    else:
        ports[path] = describe_npy(file.path, header)


def _plain(item: Any) -> Any:
    if isinstance(item, list):
        return [_plain(member) for member in item]
    return encode_float(item) if isinstance(item, float) else str(item) if isinstance(item, complex) else item
