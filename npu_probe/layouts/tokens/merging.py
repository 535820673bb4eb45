"""Merges a run's calls of its model into one, whose values have a row for each token that both runs have."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npu_probe.layouts.copies import copy_of
from npu_probe.layouts.derived import Derived, as_dtype, numbers, summarised
from npu_probe.layouts.tokens.batches import Batch, Integers, batch_of, token_ids
from npu_probe.layouts.tokens.rows import (
    HEADS_FIRST,
    Axes,
    Part,
    Shape,
    TokenRows,
    chosen_tokens,
    has_rows,
    last_tokens,
    plain_axes,
    unmatched,
)
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.arrays import known_elements
from npu_probe.storage.records import Content, Record, Value
from npu_probe.summary.model import Summary, sketch_vector

Key = tuple[str, str, int]  # a module's path, the phase, and which of its calls within one call of the model
_Members = dict[int, Record]  # the records of one key, by the number of the model's call
_UNMATCHED = "its rows could not be matched with tokens"
_ABOUT_LAYOUT = ("mask", "cache", "label")  # in the names of arguments that differ with it, and count by their effect


@dataclass
class ModelCall:
    """One call of a model on tokens, with the records of its modules in every phase."""

    root: Record
    ids: Value
    batch: Batch | None  # None if the dump lacks its ids
    records: list[Record]


def model_calls(records: Sequence[Record]) -> list[ModelCall]:
    """Those of the first model that is given tokens. Empty if one of them is not, or an update lies between them."""
    inside: dict[tuple[int, int | None], list[Record]] = defaultdict(list)
    roots: list[Record] = []
    is_updated = False
    for record in records:
        line, origin = record.line, record.forward or record
        is_updated |= line.phase == "optimizer"
        if line.kind == "module" and line.phase != "optimizer" and fmt.KERNEL not in line.flags:
            inside[origin.step, origin.line.root].append(record)
            if record.parent is None and line.phase == "forward" and not {"recomputed", fmt.STAGE} & {*line.flags}:
                if is_updated:
                    return []
                roots.append(record)
    found: list[ModelCall] = []
    for root in (each for each in roots if not found or each.module == found[0].root.module):
        own = inside[root.step, root.root]
        forward = [record for record in own if record.phase == "forward" and record is not root]
        ids = None if any(fmt.GRAPH in record.line.flags for record in own) else token_ids(root, forward)
        if ids is not None:
            found.append(ModelCall(root, ids, batch_of(root, forward, ids), own))
        elif found:
            return []
    return found


def keyed(records: Iterable[Record]) -> dict[Record, Key]:
    """For the records of one call of the model. A backward call has the number of its forward call."""
    counts: Counter[tuple[str, str]] = Counter()
    keys: dict[Record, Key] = {}
    for record in records:
        place = record.module, "recomputed" if record.recomputed else record.phase
        keys[record] = (*place, keys[record.forward][2] if record.forward in keys else counts[place])
        counts[place] += 1
    return keys


class WeightedLoss(Derived):
    """The losses of several calls, each times the gradient that it was given. So it holds any loss scale too."""

    __slots__ = ()


class Shared(NamedTuple):
    """The tokens that both runs have, and how they are to be compared."""

    slots: list[tuple[int, int]]  # where this run has each
    is_sketched: bool
    is_shifted: bool = False  # the runs count positions from different starts
    is_all: bool = True  # neither run has further tokens that a loss or a gradient would depend on
    is_accumulated: bool = False  # a run has several calls, whose losses count by their weights


@dataclass
class _Seen:
    """What the walk through one call of the model has met so far."""

    batch: Batch
    places: Integers  # of its shared tokens
    tokens: Integers  # their numbers
    axes: dict[Content, Axes] = field(default_factory=dict)
    recent: list[Content] = field(default_factory=list)  # the last real values that had all tokens
    chosen: tuple[Shape, Axes] | None = None  # the leading shape of the last value that had only some
    ignored: set[str | None] = field(default_factory=set)  # the fingerprints of what only describes the layout
    rotated: set[str | None] = field(default_factory=set)  # and of what was computed from shifted positions


class Merger:
    """Merges the records of one run. `records` are those of the merged call."""

    def __init__(self, calls: Sequence[ModelCall], shared: Shared) -> None:
        self._calls, self._shared = calls, shared
        slots = np.array(shared.slots, np.int64).reshape(-1, 2)
        order = np.argsort(slots[:, 0], kind="stable")
        groups = np.split(order, np.searchsorted(slots[order, 0], range(1, len(calls))))
        self._seen = {
            n: _Seen(c.batch, slots[g, 1], g)
            for n, (c, g) in enumerate(zip(calls, groups, strict=True))
            if c.batch and g.size
        }
        self._values: dict[tuple[Content, ...], Content | None] = {}
        self._keys: dict[Record, Key] = {}
        self._rotated: set[Record] = set()  # the calls that give such values
        self._members: dict[Key, _Members] = defaultdict(dict)
        self._order: dict[Key, tuple[int, ...]] = {}
        for number in self._seen:
            self._list(number)
        self._parents = {record.parent for record in self._keys}
        self.merged = {key: self._merge(self._members[key]) for key in sorted(self._order, key=self._order.__getitem__)}
        self.records, self.has_all_tokens = list(self.merged.values()), shared.is_all
        # By the value of a single call: the merged value that holds its rows.
        self.holders = {each: whole for parts, whole in self._values.items() if whole for each in parts}
        for key, record in self.merged.items():
            first = next(iter(self._members[key].values()))
            record.parent, record.forward = (self._merged_of(each) for each in (first.parent, first.forward))
            record.line.call, record.line.root = key[2], 0

    def _merged_of(self, record: Record | None) -> Record | None:
        while record is not None and record not in self._keys:
            record = record.parent
        return record and self.merged[self._keys[record]]

    def _list(self, number: int) -> None:
        """A module that earlier calls have not run, such as an expert, takes its place behind the one before it."""
        call = self._calls[number]
        last: tuple[int, ...] = (0,)
        keys = keyed(r for r in call.records if self._shared.is_all or (r.phase == "forward" and not r.recomputed))
        self._keys |= keys
        for record, key in keys.items():
            self._members[key][number] = record
            last = self._order.setdefault(
                key, (last[0], len(self._order)) if number != next(iter(self._seen)) else (len(self._order),)
            )
        told = (v for v in call.root.inputs if is_discrete(v.dtype) and v is not call.ids and "pos" not in v.path)
        self._seen[number].ignored = {value.fingerprint for value in told} - {call.ids.fingerprint, None}

    def _merge(self, members: _Members) -> Record:
        first = next(iter(members.values()))
        record = copy_of(first)
        record.inputs, record.outputs = (self._ports(members, is_result) for is_result in (False, True))
        line = record.line
        line.returned = {}  # such as a cache, which only one layout has
        line.arguments = {n: a for n, a in line.arguments.items() if n not in line.keywords or isinstance(a, float)}
        return record

    def _ports(self, members: _Members, is_result: bool) -> list[Value]:
        by_path: dict[tuple[str, str], dict[int, Value]] = defaultdict(dict)
        for number, record in members.items():
            for value in record.outputs if is_result else record.inputs:
                by_path[value.path, value.role][number] = value
        merged = []
        for (path, role), values in by_path.items():
            if (content := self._port(members, values, is_result)) is not None:
                merged.append(Value(path, content, role, next(iter(values.values())).written))
        return merged

    def _port(self, members: _Members, values: dict[int, Value], is_result: bool) -> Content | None:
        number, value = next(iter(values.items()))
        record, contents = members[number], [each.content for each in values.values()]
        if record.phase == "backward" and is_result and value.written:  # `.grad`, which has summed all passes
            return contents[-1]
        if any(each.written for each in values.values()) and value.role != "activation":
            return None
        if value.role in ("parameter", "buffer"):
            return (
                contents[0]
                if len({each.fingerprint for each in values.values()}) == 1 or value.role == "parameter"
                else None
            )
        if record.phase == "backward" and is_result and _is_of_parameter(record, value):
            return _sum(contents, self._shared.is_sketched)
        if not value.shape:
            return self._loss(values) if record.phase == "forward" and is_result else None
        if (
            self._shared.is_shifted
            and is_result == (record.phase != "backward")
            and self._has_positions(record, value, number)
        ):
            self._rotated.add(record)
            for number, each in values.items():
                self._seen[number].rotated |= {each.fingerprint} - {None}
            return None
        if not is_result and self._is_ignored(record, value, number):
            return None
        key = tuple(contents)
        if key not in self._values:
            self._values[key] = self._by_token(members, values, is_result)
        return self._values[key]

    def _is_ignored(self, record: Record, value: Value, number: int) -> bool:
        """Whether it only describes the layout. It counts all the same where it is looked up in a table."""
        if record not in self._parents and any(each.role == "parameter" for each in record.inputs):
            return False
        is_named = any(word in value.path for word in _ABOUT_LAYOUT)
        return is_named or value.fingerprint in self._seen[number].ignored or self._is_positional(value, number)

    def _is_positional(self, value: Value, number: int) -> bool:
        """Whether it differs just because the runs count positions from different starts."""
        is_told = is_discrete(value.dtype) and "pos" in value.path
        return self._shared.is_shifted and (is_told or value.fingerprint in self._seen[number].rotated)

    def _has_positions(self, record: Record, result: Value, number: int) -> bool:
        """For a result or its gradient: rotary tables, and what they have rotated. Attention undoes the shift."""
        if record.phase == "backward":
            return record.forward in self._rotated
        if record in self._parents:
            return self._is_positional(result, number)
        is_given = any(self._is_positional(value, number) for value in record.inputs)
        return is_given and all(value.role != "parameter" for value in record.inputs)

    def _by_token(self, members: _Members, values: dict[int, Value], is_result: bool) -> Content | None:
        like = next(iter(values.values())).content
        if all(_is_over_keys(value.shape, self._seen[number].batch) for number, value in values.items()):
            return None
        found = self._axes(members, values, is_result)
        if found is None or not all(
            has_rows(values[n].content, axes, self._shared.is_sketched) for n, axes in found.items()
        ):
            is_cache = any(value.written for value in values.values()) or not is_result
            return None if is_cache and (is_discrete(like.line.dtype) or found is None) else unmatched(like, _UNMATCHED)
        parts = []
        for number, axes in found.items():
            seen, content = self._seen[number], values[number].content
            seen.axes[content], rows = axes, axes.rows[seen.places]
            if not is_discrete(like.line.dtype) and (axes.rows >= 0).all():
                seen.recent = [content, *seen.recent[:3]]
            parts.append(Part(content, axes, rows[rows >= 0], seen.tokens[rows >= 0]))
        if len({part.content.line.dtype for part in parts}) > 1 and not self._shared.is_sketched:
            return unmatched(like, "its calls gave it different dtypes")
        features = parts[0].axes.features(like.line.shape)
        return TokenRows(parts, len(self._shared.slots), features, self._shared.is_sketched)

    def _axes(self, members: _Members, values: dict[int, Value], is_result: bool) -> dict[int, Axes] | None:
        """In each call the value must have the same features, which settles what a lone shape leaves open."""
        ways = {n: self._known(n, members[n], v) or plain_axes(v.shape, self._seen[n].batch) for n, v in values.items()}
        if (found := _agreeing(ways, values)) is not None:
            return found
        for number, value in values.items():
            ways[number] = [*self._chosen(number, value), *ways[number]]
            if (
                is_result
                and members[number].parent is None
                and (last := last_tokens(value.shape, self._seen[number].batch))
            ):
                ways[number].append(last)
        return _agreeing(ways, values)

    def _known(self, number: int, record: Record, value: Value) -> list[Axes]:
        """A gradient has the axes of its value, and a result those of an input with the same leading dimensions."""
        known = self._seen[number].axes
        if value.content in known:
            return [known[value.content]]
        if record.phase == "backward":
            forward = (*record.forward.inputs, *record.forward.outputs) if record.forward else ()
            return [
                known[v.content]
                for v in forward
                if v.path == value.path and v.shape == value.shape and v.content in known
            ][:1]
        return []

    def _chosen(self, number: int, value: Value) -> list[Axes]:
        seen = self._seen[number]
        found = (chosen_tokens(value.content, source, seen.axes[source]) for source in seen.recent)
        if (axes := next(filter(None, found), None)) is not None:
            seen.chosen = value.shape[:-1], axes
        return [seen.chosen[1]] if seen.chosen and seen.chosen[0] == value.shape[:-1] else []

    def _loss(self, values: dict[int, Value]) -> Content | None:
        """Of several calls, the sum that was differentiated: each loss times the gradient that it was given."""
        like = next(iter(values.values()))
        if not self._shared.is_all:
            return None
        total = 0.0
        for number, value in values.items():
            call = self._calls[number]
            given = (v for r in call.records if r.forward is call.root for v in r.inputs if v.path == value.path)
            weight = (
                next((known_elements(v.content) for v in given), None) if self._shared.is_accumulated else np.ones(1)
            )
            if weight is None or (loss := known_elements(value.content)) is None:
                return unmatched(like.content, "no backward pass shows how the calls' losses are weighted")
            total += float(weight[0] * loss[0])
        kind = WeightedLoss if self._shared.is_accumulated else Derived
        return kind(like.content, (), lambda: as_dtype(np.array([total]), like.dtype))


def _agreeing(ways: dict[int, list[Axes]], values: dict[int, Value]) -> dict[int, Axes] | None:
    """One way for each call, all of one form. None also if heads cannot be told from as many tokens."""
    forms = {n: {_form(axes, values[n].shape): axes for axes in reversed(each)} for n, each in ways.items()}
    widest = max(values, key=lambda number: values[number].content.size)
    common = [form for axes in ways[widest] if (form := _form(axes, values[widest].shape))]
    common = [form for form in common if all(form in each for each in forms.values())]
    if not common or (common[0][0], not common[0][1]) in common:
        return None
    return {number: each[common[0]] for number, each in forms.items()}


def _form(axes: Axes, shape: Shape) -> tuple[Shape, bool]:
    return axes.features(shape), axes.order == HEADS_FIRST and shape[1] > 1


def _is_over_keys(shape: Shape, batch: Batch) -> bool:
    """Whether it may hold attention's weights, whose columns are tokens too."""
    length = batch.ids.shape[1]
    keys = {length + batch.cached, length if batch.positions is None else int(batch.positions.max()) + 1}
    return len(shape) == 4 and shape[2] == length and shape[3] in keys


def _is_of_parameter(record: Record, value: Value) -> bool:
    return record.forward is not None and any(
        v.role == "parameter" and v.path == value.path for v in record.forward.inputs
    )


def _sum(contents: list[Content], is_sketched: bool) -> Content:
    """The calls' shares of a parameter's gradient. Sketches add up, and then tell the norm too."""
    like = contents[0]
    if not is_sketched and all(content.saved for content in contents):
        if len(contents) == 1:
            return like
        return Derived(
            like, like.line.shape, lambda: as_dtype(sum(map(numbers, contents[1:]), numbers(like)), like.line.dtype)
        )
    sketches = [
        sketch for each in contents if not each.borrowed and (sketch := sketch_vector(each.summary)) is not None
    ]
    if len(sketches) < len(contents):
        return unmatched(like, "its shares have no sketches to add up")
    total = np.sum(sketches, 0)
    nans, infs = (sum(getattr(each.summary, count) or 0 for each in contents) for count in ("nan_count", "inf_count"))
    norm = math.hypot(*total)
    return summarised(
        like,
        like.line.shape,
        Summary(None, None, None, norm, min(nans, 1), min(infs, 1), None, total.astype("<f4").tobytes(), norm),
    )
