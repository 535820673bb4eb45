"""Keeps track of which rank holds which element when merged values are laid out again, a row for each token."""

from collections.abc import Iterable, Mapping

from npu_probe.layouts.ranks.assembly import Assembly
from npu_probe.layouts.ranks.wholes import Whole
from npu_probe.layouts.tokens.rows import TokenRows
from npu_probe.storage.records import Content


def with_token_rows(assemblies: Mapping[Content, Assembly], values: Iterable[Content]) -> Mapping[Content, Assembly]:
    """With an assembly for each of these values whose calls all have one."""
    rows = (value for value in dict.fromkeys(values if assemblies else ()) if isinstance(value, TokenRows))
    return {**assemblies, **{value: found for value in rows if (found := _assembly(value, assemblies))}}


def _assembly(rows: TokenRows, assemblies: Mapping[Content, Assembly]) -> Assembly | None:
    found = [assemblies.get(part.content) for part in rows.parts]
    wholes = [each.whole for each in found if each and each.whole and len(each.reading.copies) == 1]
    labels = [whole.owners for whole in wholes if whole.owners is not None]
    if found[0] is None or len(labels) < len(found) or not (rows.saved and rows.present.all()):
        return None
    parts = tuple(dict(part for whole in wholes for part in whole.parts).items())
    whole = Whole(rows, rows, parts, lambda: rows.arranged([label() for label in labels]))
    return Assembly(found[0].reading._replace(copies=[whole]), whole)
