"""A weight as a module uses it, and its link with one of the other run."""

import enum
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from npu_probe.layouts.ports.cuts import Cut
from npu_probe.storage.records import Content

Key = tuple[str, str]  # a module, and a parameter's path from there
Fusion = tuple[int, str, Sequence[str]]  # a side, its module, and the other side's modules that it stands for
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def kind_of(path: str) -> str:
    """The path with `*` for each number."""
    return _NUMBER.sub("*", path)


def numbers_in(path: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(path)))


def numbered(path: str, numbers: Iterable[int]) -> str:
    rest = iter(numbers)
    return _NUMBER.sub(lambda _: str(next(rest)), path)


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter as one module uses it. A tied one has several such uses."""

    module: str
    path: str
    name: str  # the parameter's own
    content: Content
    given: Hashable = None  # the module's input, which it shares with those that it could be fused with
    is_seen: bool = True  # or else only its gradient is, which `content` then holds

    @property
    def key(self) -> Key:
        return self.module, self.path

    @property
    def place(self) -> str:
        return f"{self.module}.{self.path}".lstrip(".")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.content.line.shape

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) > 1


class Basis(enum.Enum):
    """What a link rests on."""

    CONTENT = enum.auto()
    NAME = enum.auto()
    ORDER = enum.auto()


@dataclass(frozen=True, eq=False)
class Link:
    """Two weights that are the same, or of which one is `cut` from the other."""

    part: Weight
    whole: Weight
    side: int  # of the whole: 0 for the first run, 1 for the second
    basis: Basis
    cut: Cut | None = None

    @property
    def keys(self) -> tuple[Key, Key]:
        """What it is known by from one step to the next."""
        return self.of(0).key, self.of(1).key

    def of(self, side: int) -> Weight:
        return self.whole if side == self.side else self.part
