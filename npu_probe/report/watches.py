"""The changes that watches found, as text."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from npu_probe.storage import format as fmt
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Record

_BY_CONCERN = (fmt.UNDECLARED_WRITE, fmt.BETWEEN_OPERATORS, fmt.DECLARED_WRITE)
_MOST_LISTED = 5  # of each class of change, for each watch


def describe_change(record: Record) -> str:
    if record.change == fmt.NO_CHANGE:
        return f"{record.change} in {record.arguments.get('checks', 0):,} checks"
    place = record.op + (f" in {record.module}" if record.module else "")
    place += f" at {record.source}" if record.source else ""
    if record.change != fmt.BETWEEN_OPERATORS:
        return f"{record.change} by {place}"
    after = record.arguments.get("after")
    return f"{record.change}, {f'after {after} and ' if after else ''}before {place}"


def watch_lines(run: Run) -> Iterator[str]:
    """Over all steps and ranks, since nobody knows in which one to look. Undeclared writes come first."""
    places: dict[str, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for rank, entry in run.watched:
        places[entry.name][entry.change].append((entry.step, rank))
    for name, by_change in places.items():
        found = {change: by_change[change] for change in _BY_CONCERN if change in by_change}
        counts = "; ".join(f"{change}: {len(each):,}" for change, each in found.items())
        yield f"  watch     {name}: {counts or fmt.NO_CHANGE}"
        for change, each in found.items():
            records = (record for place in dict.fromkeys(each) for record in run.records(*place))
            own = (record for record in records if (record.line.name, record.change) == (name, change))
            for record in itertools.islice(own, _MOST_LISTED):
                yield f"              step {record.step}, rank {record.rank}: {describe_change(record)}"
            if len(each) > _MOST_LISTED:
                yield f"              ... and {len(each) - _MOST_LISTED:,} more, up to step {each[-1][0]}"
