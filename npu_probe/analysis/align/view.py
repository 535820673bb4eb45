"""One step of one run as the later stages see it, and the means to make another view of it."""

import glob
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from npu_probe.analysis.result import Culprit
from npu_probe.layouts.copies import copied
from npu_probe.layouts.ranks.assembly import Assembly
from npu_probe.layouts.tokens.matched import MatchedTokens
from npu_probe.storage.format import Header
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value


class Marks(NamedTuple):
    """What a following run has noted in a step."""

    leader: str  # the id of the run that it followed
    drew: frozenset[str | int | None]  # calls that drew random numbers of their own; root calls that came after draws
    # If it followed a port: by module and call, the paths of the inputs, results and gradients that it took.
    took: Mapping[tuple[str, int | None], Mapping[str, list[str]]] | None = None
    taken: frozenset[Value] | None = None  # all that it took, once a port's records have been rewritten


@dataclass(frozen=True)
class View:
    """The records that are to be paired. A pass that changes one puts a copy here, so the reader's stay as they are."""

    records: list[Record]
    header: Header
    path: str = "DUMP"  # of the dump, for messages
    rename: Callable[[str], str] = str  # from this run's names of parameters to the target's
    notes: tuple[str, ...] = ()  # what the passes inferred, or left out
    gaps: tuple[str, ...] = ()  # what they could not match, which stands in the way of a pass
    culprits: tuple[Culprit, ...] = ()  # what they found wrong themselves, ahead of the judge's findings
    originals: list[Record] = field(default_factory=list)  # the reader's, which values link to weakly
    set_aside: list[Record] = field(default_factory=list)  # checked by a pass itself, and not to be paired
    marks: Marks | None = None
    assemblies: Mapping[Content, Assembly] = field(default_factory=dict)  # if ranks were merged: how, for each value
    splits_batch: bool = False  # its merged ranks had different parts of the batch
    tokens: Callable[[], MatchedTokens | None] | None = None  # in the target's view, if both dumps have rows
    token_count: int = 0  # if its calls were merged into one, whose values have the shape `[1, tokens, ...]`

    def name_of(self, value: Value) -> str | None:
        """The target's name for a parameter or buffer."""
        name = value.content.line.name
        return name and self.rename(name)

    def command_for(self, record: Record) -> str:
        """The command that shows one of its records."""
        options = ["--step", str(record.step), "--rank", str(record.rank), "--match", glob.escape(record.name)]
        return shlex.join(["npu-probe", "show", self.path, *options, "--details"])

    def noting(self, *notes: str) -> "View":
        return replace(self, notes=(*self.notes, *notes))

    def keeping(self, is_wanted: Callable[[Record], bool]) -> "View":
        """A view with copies of the wanted records, which a pass may change. The others are no longer parents."""
        return replace(self, records=copied(filter(is_wanted, self.records)))

    def copied(self) -> "View":
        return self.keeping(lambda _: True)


def view_of(run: Run, step: int, rank: int) -> View:
    records = list(run.records(step, rank))
    return View(records, run.header(rank), str(run.path), originals=records)


def at_path(value: Value, path: str) -> Value:
    """The same value under another argument path."""
    return Value(path, value.content, value.role, value.written)
