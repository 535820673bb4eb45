"""Merges a run's calls of its model into one, whose values have a row for each token that both runs have."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npu_probe.layouts.copies import copy_of
from npu_probe.layouts.tokens.axes import Axes, AxesFinder, agreeing
from npu_probe.layouts.tokens.batches import Integers
from npu_probe.layouts.tokens.calls import ModelCall
from npu_probe.layouts.tokens.rows import Part, TokenRows, has_rows, unmatched
from npu_probe.layouts.tokens.sums import summed_shares, weighted_loss
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.records import Content, Record, Value

_Key = tuple[str, str, int]  # a module's path, the phase, and which of its calls within one call of the model
_Members = dict[int, Record]  # the records of one key, by the number of the model's call
_Values = dict[int, Value]  # likewise, their values at one path
_ABOUT_LAYOUT = ("mask", "cache", "label")  # in the names of arguments that differ with it, and count by their effect


class Shared(NamedTuple):
    """The tokens that both runs have, and how they are to be compared."""

    slots: list[tuple[int, int]]  # where this run has each
    is_sketched: bool
    is_shifted: bool = False  # the runs count positions from different starts
    is_all: bool = True  # neither run has further tokens that a loss or a gradient would depend on
    is_accumulated: bool = False  # a run has several calls, whose losses count by their weights
    wants_loss: bool = True  # not if the other run has no labels to compute one from


@dataclass
class _Seen:
    """One call of the model, and what the walk through it has met so far."""

    finder: AxesFinder
    places: Integers  # of its shared tokens
    tokens: Integers  # their numbers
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
            number: _Seen(AxesFinder(call.batch), slots[tokens, 1], tokens)
            for number, (call, tokens) in enumerate(zip(calls, groups, strict=True))
            if call.batch and tokens.size
        }
        self._values: dict[tuple[tuple[Content, int], ...], Content | None] = {}
        self._keys: dict[Record, _Key] = {}
        self._members: dict[_Key, _Members] = defaultdict(dict)
        self._order: dict[_Key, tuple[int, int]] = {}
        self._rotated: set[Record] = set()  # the calls that give what was computed from shifted positions
        self.holders: dict[Content, Content] = {}  # by the value of a single call: the merged one with its rows
        for number in self._seen:
            self._list(number)
        self._parents = {record.parent for record in self._keys}
        self._merged = {
            key: self._merge(self._members[key]) for key in sorted(self._order, key=self._order.__getitem__)
        }
        self.records = list(self._merged.values())
        for key, record in self._merged.items():
            first = next(iter(self._members[key].values()))
            record.parent, record.forward = (self._merged_of(each) for each in (first.parent, first.forward))
            record.line.call, record.line.root = key[2], 0

    def _merged_of(self, record: Record | None) -> Record | None:
        while record is not None and record not in self._keys:
            record = record.parent
        return record and self._merged[self._keys[record]]

    def _list(self, number: int) -> None:
        """A module that earlier calls have not run, such as an expert, takes its place behind the one before it."""
        call, is_first, before = self._calls[number], not self._order, 0
        keys = _keyed(r for r in call.records if self._shared.is_all or (r.phase == "forward" and not r.recomputed))
        self._keys |= keys
        for record, key in keys.items():
            self._members[key][number] = record
            count = len(self._order)
            before = self._order.setdefault(key, (count if is_first else before, count))[0]
        told = (v for v in call.root.inputs if is_discrete(v.dtype) and v is not call.ids and "pos" not in v.path)
        self._seen[number].ignored = {value.fingerprint for value in told} - {call.ids.fingerprint, None}

    def _merge(self, members: _Members) -> Record:
        record = copy_of(next(iter(members.values())))
        record.inputs, record.outputs = (self._ports(members, is_result) for is_result in (False, True))
        line = record.line
        line.returned = {}  # such as a cache, which only one layout has
        line.arguments = {n: a for n, a in line.arguments.items() if n not in line.keywords or isinstance(a, float)}
        return record

    def _ports(self, members: _Members, is_result: bool) -> list[Value]:
        by_path: dict[tuple[str, str], _Values] = defaultdict(dict)
        for number, record in members.items():
            for value in record.outputs if is_result else record.inputs:
                if value.content.size:  # an expert may be called with no tokens
                    by_path[value.path, value.role][number] = value
        merged = []
        for (path, role), values in by_path.items():
            if (content := self._port(members, values, is_result)) is not None:
                merged.append(Value(path, content, role, next(iter(values.values())).written))
        return merged

    def _port(self, members: _Members, values: _Values, is_result: bool) -> Content | None:
        """None for a value that is left out, because it counts only by its effect."""
        number, value = next(iter(values.items()))
        record, contents = members[number], [each.content for each in values.values()]
        is_gradient = record.phase == "backward"
        if is_gradient and is_result and value.written:  # `.grad`, which has summed all passes
            return contents[-1]
        if value.role in ("parameter", "buffer"):
            changed = [each.content for each in values.values() if each.fingerprint != value.fingerprint]
            is_state = any(each.written for each in values.values()) or (changed and value.role == "buffer")
            return None if is_state else [*changed, value.content][0]
        if is_gradient and is_result and _is_of_parameter(record, value):
            return summed_shares(contents, self._shared.is_sketched)
        if not value.shape:
            return self._loss(values) if is_result and not is_gradient else None
        if self._shared.is_shifted and is_result != is_gradient and self._has_positions(record, value, number):
            self._rotated.add(record)
            for number, each in values.items():
                self._seen[number].rotated |= {each.fingerprint} - {None}
            return None
        if not is_result and self._is_ignored(record, value, number):
            return None
        return self._by_token(members, values, is_result)

    def _loss(self, values: _Values) -> Content | None:
        like = next(iter(values.values())).content
        if not self._shared.wants_loss:
            return None
        if not self._shared.is_all:
            return unmatched(like, "it sums over tokens that only one run has")
        losses = [(self._calls[number], value) for number, value in values.items()]
        return weighted_loss(losses) if self._shared.is_accumulated else like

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

    def _by_token(self, members: _Members, values: _Values, is_result: bool) -> Content | None:
        number, first = next(iter(values.items()))
        record, like = members[number], first.content
        if all(self._seen[n].finder.is_over_keys(members[n], value) for n, value in values.items()):
            return None
        found = self._axes(members, values, is_result and record.parent is None and record.phase == "forward")
        is_sketched = self._shared.is_sketched and not all(
            is_discrete(v.dtype) or len(v.shape) < 2 for v in values.values()
        )
        if found is None or not all(has_rows(values[n].content, axes, is_sketched) for n, axes in found.items()):
            is_cache = not is_result or any(value.written for value in values.values())
            is_left_out = is_cache and (is_discrete(like.line.dtype) or found is None)
            return None if is_left_out else unmatched(like, "its rows could not be matched with tokens")
        if record.phase == "backward" and any(axes.is_broadcast for axes in found.values()):
            return unmatched(like, "it is summed over the batch")
        if not is_sketched and len({value.dtype for value in values.values()}) > 1:
            return unmatched(like, "its calls gave it different dtypes")
        key = tuple((values[n].content, hash(axes.rows.tobytes())) for n, axes in found.items())
        if key not in self._values:
            parts = [self._part(n, values[n].content, axes) for n, axes in found.items()]
            whole = TokenRows(parts, len(self._shared.slots), found[number].features(first.shape), is_sketched)
            self._values[key] = whole
            self.holders |= {part.content: whole for part in parts}
        return self._values[key]

    def _part(self, number: int, content: Content, axes: Axes) -> Part:
        seen = self._seen[number]
        seen.finder.note(content, axes)
        rows = axes.rows[seen.places]
        return Part(content, axes, rows[rows >= 0], seen.tokens[rows >= 0])

    def _axes(self, members: _Members, values: _Values, is_final: bool) -> dict[int, Axes] | None:
        """In each call the value must have the same features, which settles what a lone shape leaves open."""
        finders = {number: self._seen[number].finder for number in values}
        if is_final:
            return agreeing({n: finders[n].promised(value) for n, value in values.items()}, values)
        ways = {n: finders[n].evident(members[n], value) for n, value in values.items()}
        return agreeing(ways, values) or agreeing(
            {n: finders[n].chosen(v) + ways[n] for n, v in values.items()}, values
        )


def _keyed(records: Iterable[Record]) -> dict[Record, _Key]:
    """For the records of one call of the model. A backward call has the number of its forward call."""
    counts: Counter[tuple[str, str]] = Counter()
    keys: dict[Record, _Key] = {}
    for record in records:
        place = record.module, "recomputed" if record.recomputed else record.phase
        keys[record] = (*place, keys[record.forward][2] if record.forward in keys else counts[place])
        counts[place] += 1
    return keys


def _is_of_parameter(record: Record, value: Value) -> bool:
    given = record.forward.inputs if record.forward else []
    return any(each.role == "parameter" and each.path == value.path for each in given)
