"""The page's view of what alignment inferred: which modules, sequences and shards it took to belong together."""

from collections.abc import Iterator
from typing import NamedTuple

from npu_probe.analysis.align.view import View
from npu_probe.analysis.explain.by_token import matched_tokens
from npu_probe.analysis.phrases import counted, some
from npu_probe.analysis.result import Comparison
from npu_probe.analysis.step_comparison import ComparedStep
from npu_probe.layouts.ports.weights import kind_of
from npu_probe.layouts.ranks.assembly import Assembly
from npu_probe.layouts.tokens.sequences import Sequence

_MOST_SEQUENCES = 10_000


class Table(NamedTuple):
    """One kind of inference."""

    title: str
    about: str
    columns: list[str]
    rows: list[list[str]]


class Alignment:
    """Gathers it from the steps of a comparison."""

    def __init__(self) -> None:
        self._notes: dict[str, None] = {}
        self._sequences: list[list[str]] = []
        self._merged: dict[tuple[str, ...], None] = {}

    def add(self, step: int, compared: ComparedStep) -> None:
        measured = compared.measured
        self._notes |= dict.fromkeys(note for view in measured.views for note in view.notes)
        for side, view in zip(("target", "reference"), measured.views, strict=True):
            self._merged |= dict.fromkeys((side, *row) for row in _merged_values(view))
        tokens = matched_tokens(measured) if measured.target.token_count else None
        for match in tokens.shared.matches[: _MOST_SEQUENCES - len(self._sequences)] if tokens else ():
            sides = map(_laid_out, (match.target, match.reference))
            self._sequences.append([str(step), *sides, f"{match.length:,}{', then they part' * match.has_parted}"])

    def tables(self, result: Comparison) -> list[Table]:
        """There are none for two runs that paired as they were."""
        modules = [
            [mine, theirs if isinstance(theirs, str) else ", ".join(theirs)] for mine, theirs in result.map.items()
        ]
        tables = [
            Table(
                "Notes",
                "What was inferred or left out, before anything was judged.",
                [],
                [[each] for each in self._notes],
            ),
            Table(
                "Modules",
                "Paired though their names differ. --write-map writes them to a file, to correct and give to --map.",
                ["Target", "Reference"],
                [[name or "the model" for name in row] for row in modules],
            ),
            Table(
                "Sequences",
                "Matched by their ids. Each module's calls were merged into one, with a row for each shared token.",
                ["Step", "Target", "Reference", "Shared tokens"],
                self._sequences,
            ),
            Table(
                "Ranks",
                "How the ranks' parts of each value were put together. A * stands for a layer's number.",
                ["Run", "Module", "Value", "Made of"],
                list(map(list, self._merged)),
            ),
        ]
        return [table for table in tables if table.rows]


def _laid_out(sequence: Sequence) -> str:
    calls = len({call for call, _ in sequence.slots})
    return f"sequence {sequence.number}: {counted(len(sequence.ids), 'token')} in {counted(calls, 'call')}"


def _merged_values(view: View) -> Iterator[tuple[str, str, str]]:
    for record in view.records if view.assemblies else ():
        if (record.kind, record.phase) == ("module", "forward"):
            for value in (*(each for each in record.inputs if each.role == "parameter"), *record.outputs):
                if (assembly := view.assemblies.get(value.content)) is not None:
                    yield kind_of(record.module) or "the model", value.path, _made_of(assembly)


def _made_of(assembly: Assembly) -> str:
    whole = assembly.whole
    if whole is None:
        return "nothing: its parts could not be put together"
    ranks, part = f"rank{'s' * (len(whole.ranks) > 1)} {some(whole.ranks)}", whole.parts[0][1].line.shape
    dims = [str(dim) for dim, sizes in enumerate(zip(part, whole.shape, strict=False)) if sizes[0] != sizes[1]]
    if len(whole.parts) == 1:
        return f"the whole, as {ranks} has it"
    if len(part) != len(whole.shape):
        return f"flat shards of {ranks}"
    joined = f", joined along dim {' and '.join(dims)}" * bool(dims)
    return f"{'slices' if whole.owners else 'the sum of the terms'} of {ranks}{joined}"
