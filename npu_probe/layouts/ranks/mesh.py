"""Infers from one step's records how a job's ranks are arranged: in pipeline stages, and in groups that share data."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.records import Record, Value

_LAYER = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a path that is a number


@dataclass
class Stage:
    """The ranks that hold the same modules. A job without a pipeline has one stage."""

    grid: list[list[int]]  # a row for each part of the batch, with the ranks that share it; all in rank order
    is_fed: bool = field(default=False, compare=False)  # it was seen to be given what the stage before it gave
    shifts: dict[str, int] = field(default_factory=dict)  # by list of layers: how many the stages before it hold

    @property
    def ranks(self) -> list[int]:
        return [rank for row in self.grid for rank in row]

    def on(self, ranks: int) -> "Stage":
        """For a stage of chunks: the same with the ranks that hold them."""
        return replace(self, grid=[[chunk % ranks for chunk in row] for row in self.grid])

    def rename(self, path: str) -> str:
        """The path of a module or parameter in the whole model."""
        found = _LAYER.search(path) if self.shifts else None
        if found is None:
            return path
        layers = path[: found.start()]
        return f"{layers}{int(found[0]) + self.shifts.get(layers, 0)}{path[found.end() :]}"


def infer_stages(steps: Mapping[int, Sequence[Record]]) -> list[Stage]:
    """The stages in the order of the dataflow, from each rank's records of modules."""
    forward = {
        rank: [r for r in records if r.line.kind == "module" and r.line.phase == "forward" and not r.recomputed]
        for rank, records in sorted(steps.items())
    }
    depths = _depths(forward)
    groups: dict[tuple[int, frozenset[str]], list[int]] = defaultdict(list)
    for rank, records in forward.items():
        groups[depths[rank], frozenset(_LAYER.split(record.module)[0] for record in records)].append(rank)
    is_linked = len({depth for depth, _ in groups}) == len(groups)
    first, *later = (groups[key] for key in (sorted(groups, key=lambda key: key[0]) if is_linked else groups))
    stages = [Stage(_by_data(first, forward))]
    for ranks in later:  # their inputs may be split further, so they are arranged like the first stage
        twins = dict(zip(first, ranks, strict=False))
        is_alike = len(ranks) == len(first)
        grid = [[twins[rank] for rank in row] for row in stages[0].grid] if is_alike else _by_data(ranks, forward)
        stages.append(Stage(grid, is_linked))
    _number_layers(stages, forward)
    return stages


def given_data(records: Iterable[Record]) -> list[Value]:
    """The tensors that a rank's outermost calls are given."""
    outermost = (r for r in records if r.parent is None and r.line.kind == "module" and r.line.phase == "forward")
    return [value for record in outermost for value in record.inputs if value.role == "activation"]


def _depths(forward: Mapping[int, list[Record]]) -> dict[int, int]:
    """How many stages lie before each rank. A stage is given the very bits that the one before it returned."""
    senders: dict[str, int] = {}
    for rank, records in forward.items():
        outermost = [record for record in records if record.parent is None]
        results = (v for r in outermost if r.root == outermost[-1].root for v in r.outputs)
        senders = dict.fromkeys(_telling(results), rank) | senders if len(forward) > 1 else {}
    before: dict[int, int] = {}
    for rank, records in forward.items() if senders else ():
        own = set(_telling(value for record in records for value in record.outputs))
        given = _telling(value for record in records for value in record.inputs)
        links = [senders[bits] for bits in given if bits in senders and bits not in own]
        before |= {rank: links[0]} if links else {}
    depths = {}
    for rank in forward:
        chain = {rank}
        at = rank
        while (at := before.get(at, rank)) not in chain:
            chain.add(at)
        depths[rank] = len(chain) - 1
    return depths


def _telling(values: Iterable[Value]) -> Iterable[str]:
    """The fingerprints of the activations that two ranks would not hold by chance."""
    for value in values:
        if value.fingerprint and value.role == "activation" and value.min != value.max and not is_discrete(value.dtype):
            yield value.fingerprint


def _by_data(ranks: list[int], forward: Mapping[int, list[Record]]) -> list[list[int]]:
    rows: dict[Hashable, list[int]] = defaultdict(list)
    for rank in ranks:
        rows[tuple((value.shape, value.fingerprint) for value in given_data(forward[rank]))].append(rank)
    is_even = len(set(map(len, rows.values()))) == 1
    return list(rows.values()) if is_even else [[rank] for rank in ranks]


def _number_layers(stages: list[Stage], forward: Mapping[int, list[Record]]) -> None:
    """A stage whose layers start at 0 again goes on counting where the stages before it ended."""
    counts: dict[str, int] = {}
    for stage in stages if len(stages) > 1 else ():
        numbers: dict[str, set[int]] = defaultdict(set)
        for path in {record.module for rank in stage.ranks for record in forward[rank]}:
            if found := _LAYER.search(path):
                numbers[path[: found.start()]].add(int(found[0]))
        stage.shifts = {layers: counts[layers] for layers, held in numbers.items() if layers in counts and 0 in held}
        counts |= {layers: stage.shifts.get(layers, 0) + max(held) + 1 for layers, held in numbers.items()}


def describe(stages: Sequence[Stage]) -> str:
    """For a note, such as `2 pipeline stages, each of 2 parts of the batch on 4 ranks each`."""
    grid = stages[0].grid
    parts = f"{len(grid)} parts of the batch" if len(grid) > 1 else "one batch"
    ranks = f" on {len(grid[0])} ranks{' each' * (len(grid) > 1)}" * (len(grid[0]) > 1)
    renumbered = ", with their layers numbered through" * any(stage.shifts for stage in stages)
    return f"{len(stages)} pipeline stages for {parts}{ranks}{renumbered}" if len(stages) > 1 else f"{parts}{ranks}"
