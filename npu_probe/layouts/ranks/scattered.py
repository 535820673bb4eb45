"""A value of a merged record while it is still in parts, one from each rank of its stage."""

import enum
import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

from npu_probe.layouts.derived import line_like
from npu_probe.layouts.ranks.wholes import Shape, Whole, part, placed
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Value

Grid = list[list[Whole]]  # a row for each part of the batch


class Use(enum.Enum):
    """What a value is to the run, which decides how its parts may make a whole."""

    STATE = enum.auto()  # a weight or buffer, or what an optimizer is given: never a sum that is still to be taken
    DATA = enum.auto()  # what a model is given or gives: the same, and never fused
    ACTIVATION = enum.auto()
    DATA_GRADIENT = enum.auto()  # of the rank's own loss, as are the next two
    GRADIENT = enum.auto()
    SHARE = enum.auto()  # one call's share of a parameter's gradient
    ACCUMULATED = enum.auto()  # `.grad`, which may have been reduced already

    @property
    def may_be_partial(self) -> bool:
        return self not in (Use.STATE, Use.DATA, Use.DATA_GRADIENT)

    @property
    def is_of_own_loss(self) -> bool:
        return self in (Use.DATA_GRADIENT, Use.GRADIENT, Use.SHARE)

    @property
    def has_batch(self) -> bool:
        return self in (Use.DATA, Use.ACTIVATION, Use.DATA_GRADIENT, Use.GRADIENT)


class Parts:
    """What the ranks hold of one value. All calls that saw the same parts share this object."""

    def __init__(self, held: Mapping[int, Content], layout: Sequence[Sequence[int]], batch: int) -> None:
        self.held, self._layout = held, layout
        self.batch = batch  # how many samples the first rank was given
        self.may_be_routed = False  # a module's own code has made it for a child, and may have sorted its rows
        self.same_order: list[weakref.ref[Parts]] = []  # what children make of it, inside that module
        self._is_routed = False
        self._contents = weakref.WeakValueDictionary[Use, Scattered]()
        self.splits = len(layout)  # into how many parts the job divides its batch
        self.first = next(iter(held.values()))
        self.line = line_like(self.first, self.first.line.shape)  # its id and name are those of the merged step

    @property
    def absent(self) -> list[int]:
        return [rank for row in self._layout for rank in row if rank not in self.held]

    @property
    def obstacle(self) -> str | None:
        """Why the parts make no whole, if that is known without the other run."""
        if absent := self.absent:
            return f"rank {absent[0]} does not have it"
        return "each rank has put its rows in an order of its own, as for experts" if self._is_routed else None

    def take_for_routed(self) -> None:
        waiting = [self]
        while waiting:
            parts = waiting.pop()
            parts._is_routed = True
            waiting += [each for link in parts.same_order if (each := link()) and not each._is_routed]

    @cached_property
    def grid(self) -> Grid:
        """Each rank's part. In the place of a declared shard stands the whole that it belongs to."""
        wholes = {rank: part(rank, content) for rank, content in self.held.items()}
        wholes |= _declared(wholes)
        return [[wholes[rank] for rank in row] for row in self._layout]

    def of_row(self, row: int) -> "Parts | None":
        """What the ranks with one part of the batch hold, if any of them does."""
        held = {rank: self.held[rank] for rank in self._layout[row] if rank in self.held}
        own = Parts(held, [self._layout[row]], self.batch) if held else None
        if own is not None:
            own.splits, own.line.name = self.splits, self.line.name
        return own

    def used_as(self, use: Use) -> "Scattered":
        """The same content for each call that uses it so. It is held weakly, because it refers back."""
        return self._contents.get(use) or self._contents.setdefault(use, Scattered(self, use))

    @property
    def is_declared_partial(self) -> bool:
        return self.first.line.shard is not None and self.first.line.shard.kind == "partial"


class Scattered(Content):
    """Stands in a merged record until an `Assembler` has put the parts together."""

    __slots__ = ("__weakref__", "parts", "use")

    def __init__(self, parts: Parts, use: Use) -> None:
        super().__init__(parts.line, parts.first.store)
        self.parts, self.use = parts, use


def use_of(value: Value) -> Use:
    assert isinstance(value.content, Scattered)
    return value.content.use


def parts_of(content: Content) -> Parts:
    assert isinstance(content, Scattered)
    return content.parts


def _declared(wholes: Mapping[int, Whole]) -> dict[int, Whole]:
    """For each rank with a declared shard, the whole of its mesh. Replicas of a shard go into wholes of their own."""
    meshes: dict[tuple[Shape, Shape], dict[tuple[Shape, Shape], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, whole in wholes.items():
        shard: fmt.Shard | None = whole.content.line.shard
        if shard is not None and shard.kind == "box" and len(shard.offsets) == len(whole.shape):
            meshes[shard.ranks, shard.global_shape][shard.offsets, whole.shape].append(rank)
    found: dict[int, Whole] = {}
    for (_, shape), holders in meshes.items():
        boxes = sorted(box for box in holders if math.prod(box[1]))
        if sum(math.prod(sizes) for _, sizes in boxes) != math.prod(shape) or not boxes:
            continue
        copies: dict[Hashable, Whole] = {}
        for number in range(max(map(len, holders.values()))):
            members = [wholes[holders[box][number % len(holders[box])]] for box in boxes]
            if (key := tuple(member.key for member in members)) not in copies:
                copies[key] = placed(members, shape, [offsets for offsets, _ in boxes])
            found |= {ranks[number]: copies[key] for ranks in holders.values() if number < len(ranks)}
    return found
