"""Keeps track of the values that a follower has taken from its leader, while a port's records are rewritten."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from npu_probe.analysis.align.view import Marks, View
from npu_probe.storage.following import can_be_followed, is_followed, leader_id
from npu_probe.storage.records import Content, Record, Value


class Taken:
    """A value that was taken can show its error nowhere else, so each must be compared. Free runs have none."""

    def __init__(self, views: Sequence[View]) -> None:
        self.values: set[Value] = set()  # in the rewritten records
        self._before: dict[Value, Record] = {}
        self._compared: set[Value] = set()
        self._made: dict[Content, list[Value]] = defaultdict(list)
        for side, view in enumerate(views):
            if view.marks is not None and view.marks.leader == leader_id(views[1 - side].header):
                found = _by_names(view, views[1 - side]) if view.marks.took is None else _listed(view, view.marks)
                self._before = dict(found)

    def carry(self, sources: Sequence[Value | None], made: Sequence[Value]) -> None:
        """Notes that the values `made` are compared in the place of these."""
        for source in filter(None, sources if self._before and made else ()):
            self._compared.add(source)
            self._made[source.content] += made
        if sources and all(source in self._before for source in sources):
            self.values.update(made)

    def finish(self) -> list[str]:
        """Returns the follower's modules with a taken value that is compared nowhere."""
        lost = []
        for value, record in self._before.items():
            self.values.add(value)  # it may have stayed as it was
            if value not in self._compared and _is_at_edge(value, record):
                self.values.update(self._made[value.content])
                lost += [] if self._made[value.content] else [record.line.module]
        return lost


def _is_at_edge(value: Value, record: Record) -> bool:
    return value.role in ("activation", "gradient") and not value.written and record.phase != "optimizer"


def _listed(view: View, marks: Marks) -> Iterator[tuple[Value, Record]]:
    passes: Counter[tuple[str, int | None]] = Counter()
    for record in view.records:
        key = record.line.module, record.call
        if record.kind == "module" and not record.recomputed and (took := (marks.took or {}).get(key)):
            if record.phase == "forward":
                values = [v for v in record.inputs if v.path in took["inputs"] and v.role == "activation"]
                values += [v for v in record.outputs if v.path in took["results"] and not v.written]
            else:
                values = [v for v in record.inputs if v.path in took["gradients"][passes[key] :]]
                passes[key] += 1
            yield from ((value, record) for value in values)


def _by_names(view: View, leader: View) -> Iterator[tuple[Value, Record]]:
    """For a follower that took the leader for its twin."""

    def key(record: Record) -> tuple[str, int | None, str]:
        return record.line.module, record.call, record.phase

    theirs = {key(record): record for record in leader.records if can_be_followed(record) and not record.recomputed}
    for record in view.records:
        if can_be_followed(record) and not record.recomputed and (other := theirs.get(key(record))):
            for mine, leaders in ((record.inputs, other.inputs), (record.outputs, other.outputs)):
                by_path = {value.path: value for value in leaders}
                for value in mine:
                    if value.path in by_path and is_followed(by_path[value.path], value.shape, value.dtype):
                        yield value, record
