"""torchair's `dynamo_original_graph_*.txt`, which says which FX node each GE operator's result stands for."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from npu_probe.interop.calls import broken

FILE_NAME = re.compile(r"dynamo_original_graph_(?P<graph>\d+)(?:_rank_(?P<rank>\d+))?.*?(?P<time>\d*)\.txt")
_FX_NAME = re.compile(r"(\w+)-(.+)\.OUTPUT\.([\d.]+)")


class FxResult(NamedTuple):
    node: str
    target: str
    position: str


@dataclass
class GraphOp:
    inputs: list[tuple[str, int]] = field(default_factory=list)  # producer, and which of its outputs
    results: dict[int, FxResult] = field(default_factory=dict)


def read_graph(path: Path) -> dict[str, GraphOp]:
    """Protobuf's text format as its printer writes it: one field or brace to a line."""
    ops: dict[str, GraphOp] = {}
    inside: list[str] = []
    op, output, attribute = GraphOp(), -1, ""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            for line in map(str.strip, file):
                key, _, text = line.partition(": ")
                text = text.strip('"')
                if line == "}":
                    inside = inside[:-1]
                elif line.endswith(" {") and not text:
                    inside.append(line[:-2])
                    op, output = (GraphOp(), -1) if inside == ["op"] else (op, output)
                    output += inside == ["op", "output_desc"]
                elif inside == ["op"] and key == "name":
                    ops[text] = op
                elif inside == ["op"] and key == "input" and (edge := re.fullmatch(r"(.+):(\d+)", text)):
                    op.inputs.append((edge[1], int(edge[2])))
                elif key == "key":
                    attribute = text
                elif attribute == "_fx_tensor_name" and "output_desc" in inside and (name := _FX_NAME.fullmatch(text)):
                    op.results[output] = FxResult(*name.groups())
    except OSError as error:
        raise broken(path, error.strerror) from None
    if inside or not ops:
        raise broken(path, "it is cut short, or is no GE graph")
    return ops


def last_of_fused(name: str, ops: dict[str, GraphOp]) -> str | None:
    """GE names a fused operator by joining its members' names. The results are those of the last member."""
    member = None
    while name:
        member = next((name[:end] for end in range(len(name), 0, -1) if name[:end] in ops), None)
        if member is None:
            return None
        name = name[len(member) :]
    return member
