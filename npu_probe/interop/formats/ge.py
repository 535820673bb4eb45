"""GE's dumps of a compiled graph, and kernel dumps of single operators. Both have one file for each operator."""

import csv
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npu_probe.errors import DumpError
from npu_probe.interop import graph_text
from npu_probe.interop.calls import Call, Remarks, Stored, broken, unknown_inputs
from npu_probe.interop.foreign import BY_NAME, claim, make_run, rank_of, renumbering, renumbering_notes, world_size_in
from npu_probe.interop.ge_file import Operator, read_operator
from npu_probe.interop.graph_text import FxResult, GraphOp
from npu_probe.interop.schemas import parameters
from npu_probe.storage.reader import Run

TITLE = "GE or kernel dump"
_FILE_NAME = r"(?P<type>\w+)\.(?P<name>[^/]+?)(?:\.\d+){1,2}\.(?P<time>\d{13,})(?:\.\d+)*"
PATTERN = re.compile(
    r"/(?:\d{14}/(?P<device>\d+)/(?:(?P<model>[^/]+)/\d+/(?P<step>\d+)/)?)?"
    rf"(?:{_FILE_NAME}|(?(device)(?P<table>mapping|statistic)\.csv|(?!)))$"
)
_LIMITS = (
    "A GE or kernel dump has no modules, source lines, scalar arguments or phases. Step N holds call N of each graph.",
    "The inputs of GE's operators are not compared with an FX dump's: a weight that differs shows at its first use.",
    BY_NAME,
)

Graph = dict[str, GraphOp]


class _File(NamedTuple):
    time: int
    graph: str  # empty in a kernel dump
    type: str
    name: str
    path: Path
    text: Path | None


def open_dump(folder: Path, matches: list[re.Match[str]]) -> Run:
    texts = _graph_texts(folder)
    files: dict[int, dict[int, list[_File]]] = defaultdict(lambda: defaultdict(list))
    places: dict[Any, str] = {}
    renamed = renumbering([*(graph for graph, _ in texts), *map(_graph_of, matches)])
    limits = [*_LIMITS, *renumbering_notes(renamed)]
    for match in matches:
        rank, step, model = rank_of(match.string, int(match["device"] or 0)), int(match["step"] or 0), match["model"]
        graph = _graph_of(match)
        if model:
            claim(places, (rank, step, model), os.path.dirname(match.string))
        if match["table"] == "statistic":
            limits.append("GE's statistic.csv is not read. Dump with dump_data='tensor' to compare values.")
        text = texts.get((graph, rank)) or texts.get((graph, None))
        for name, path in _long_names(Path(match.string)) if match["table"] else [(match, Path(match.string))]:
            file = _File(int(name["time"]), renamed.get(graph, graph), name["type"], name["name"], path, text)
            files[rank][step].append(file)
        if graph and text is None:
            limits.append(f"{folder} has no dynamo_original_{graph}_*.txt, so {graph} cannot be paired with FX nodes.")
    if not files:
        raise DumpError(f"{folder} holds only GE's statistics, which are not read. Dump with dump_data='tensor'.")
    describe = functools.partial(_describe, read_graph=functools.cache(graph_text.read_graph))
    return make_run(folder, TITLE, files, describe, dict.fromkeys(limits), world_size_in(folder, matches))


def _graph_of(match: re.Match[str]) -> str:
    """GE adds a suffix to the name that torchair gave."""
    numbered = re.match(r"graph_\d+", match["model"] or "")
    return numbered[0] if numbered else match["model"] or ""


def _graph_texts(folder: Path) -> dict[tuple[str, int | None], Path]:
    """The latest for each graph and rank. A lone process calls itself rank 0 whatever its device is."""
    named = ((graph_text.FILE_NAME.fullmatch(path.name), path) for path in folder.rglob("dynamo_original_graph_*.txt"))
    found = sorted((name["time"], name["graph"], int(name["rank"] or 0), path) for name, path in named if name)
    alone = all(rank == 0 for _, _, rank, _ in found)
    return {(f"graph_{graph}", None if alone else rank): path for _, graph, rank, path in found}


def _long_names(table: Path) -> list[tuple[re.Match[str], Path]]:
    """A file whose name would be too long gets a number, and a row in mapping.csv."""
    try:
        rows = list(csv.reader(table.read_text(errors="replace").splitlines())) if table.stem == "mapping" else []
    except (OSError, csv.Error) as error:
        raise broken(table, error) from None
    names = ((re.fullmatch(_FILE_NAME, row[1]), row[0]) for row in rows if len(row) == 2 and row[0].isdecimal())
    return [(name, table.with_name(number)) for name, number in names if name]


def _describe(files: list[_File], remarks: Remarks, read_graph: Callable[[Path], Graph]) -> Iterator[Call]:
    graphs: dict[str, list[_File]] = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.time, file.path)):
        graphs[file.graph].append(file)
    for members in graphs.values():
        try:
            graph = read_graph(members[0].text) if members[0].text else {}
        except DumpError as error:
            remarks.damaged(str(error))
            graph = {}
        yield from _graph_calls(members, graph, remarks)


def _graph_calls(files: list[_File], graph: Graph, remarks: Remarks) -> Iterator[Call]:
    prefix = f"{files[0].graph}." if files[0].graph else ""
    calls: list[Call] = []
    made: dict[tuple[str, int], Stored] = {}
    nodes: dict[tuple[str, str], dict[str, tuple[Call, Stored]]] = defaultdict(dict)
    for file in files:
        operator = read_operator(file.path, remarks)
        name = operator.name or file.name
        # Another role than an FX node's inputs have, or they would be paired by their order, which GE changes.
        call = Call(f"{prefix}{name}:{file.type}", prefix + name, file.type, input_role="operand")
        call.inputs = _inputs(operator, graph.get(name), made)
        call.outputs = {f"output.{index}": stored for index, stored in enumerate(operator.outputs)}
        for index, (stored, origin) in enumerate(zip(operator.outputs, operator.origins, strict=True)):
            if origin is None or origin[0] not in graph:
                origin = graph_text.last_of_fused(name, graph) or name, index
            made[origin] = stored
            result: FxResult | None = graph.get(origin[0], GraphOp()).results.get(origin[1])
            if result is not None:
                nodes[prefix + result.node, result.target][f"output.{result.position}"] = call, stored
        calls.append(call)
    return _with_fx_nodes(calls, nodes, len(prefix))


def _inputs(operator: Operator, op: GraphOp | None, made: dict[tuple[str, int], Stored]) -> dict[str, Stored]:
    """With dump_mode="output" the file has none, but the graph knows whose results they are."""
    if operator.inputs:
        return {f"input.{index}": stored for index, stored in enumerate(operator.inputs)}
    edges = op.inputs if op else []
    linked = {f"input.{index}": made[edge] for index, edge in enumerate(edges) if edge in made}
    return linked if linked and len(linked) == len(edges) else linked | unknown_inputs()


def _with_fx_nodes(
    calls: list[Call], nodes: dict[tuple[str, str], dict[str, tuple[Call, Stored]]], prefix_length: int
) -> Iterator[Call]:
    """A call whose results are just those of an FX node becomes that node. Otherwise the node follows its makers."""
    order = {call: index for index, call in enumerate(calls)}
    standing_for = {call: [call] for call in calls}
    for (node, target), results in nodes.items():
        makers = sorted({call for call, _ in results.values()}, key=order.__getitem__)
        last = makers[-1]
        inputs = {f"input.{n}": each for n, each in enumerate(s for call in makers for s in call.inputs.values())}
        outputs = {path: stored for path, (_, stored) in sorted(results.items())}
        arguments = {each.name: "<not dumped>" for each in parameters(target)[1:]}
        name = f"{node}:{target}@{last.module[prefix_length:]}"
        if len(makers) == 1 and len(outputs) == len(last.outputs):
            standing_for[last].remove(last)
        standing_for[last].append(Call(name, node, target, inputs, outputs, arguments, input_role=last.input_role))
    return (each for group in standing_for.values() for each in group)
