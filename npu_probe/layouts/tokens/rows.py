"""Values that are put together from the rows of a run's calls, one for each token."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.layouts.derived import Array, Derived, bits, numbers, summary_of
from npu_probe.layouts.tokens.axes import HEADS_FIRST, Axes, Shape
from npu_probe.layouts.tokens.batches import Integers
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content
from npu_probe.summary import rows as fields
from npu_probe.summary.model import Summary


class Part(NamedTuple):
    """The rows that one call adds to a value."""

    content: Content
    axes: Axes
    rows: Integers
    tokens: Integers  # their numbers among the tokens that both runs have


class TokenRows(Derived):
    """A value of the shape `[1, tokens, ...]`, with zeros for the tokens that it lacks.

    If it is `sketched`, it has only the sketches of its rows. Its summary's sketch is then one of their sums, and can
    be compared only with another such.
    """

    __slots__ = ("_is_sketched", "_kept", "features", "parts", "present")

    def __init__(self, parts: Sequence[Part], count: int, features: Shape, is_sketched: bool) -> None:
        like = parts[0].content
        super().__init__(like, (1, count, *features), self._bits)
        if any(part.content.line.status != like.line.status for part in parts):
            self.line.status = fmt.MEASURED
        self.parts, self.features = parts, features
        self._is_sketched = is_sketched
        self._kept: Array | None = None
        self.present = np.zeros(count, bool)
        self.present[np.concatenate([part.tokens for part in parts])] = True

    def __getattr__(self, name: str) -> Summary:
        if name == "summary" and self._is_sketched:
            self.summary = _summary_of_sketches(self.sketches())
            return self.summary
        return super().__getattr__(name)

    @property
    def saved(self) -> bool:
        return not self._is_sketched

    def raw(self) -> NDArray[np.uint8] | None:  # type: ignore[override]
        return None if self._is_sketched else super().raw()

    def restricted(self, tokens: NDArray[np.bool_]) -> "TokenRows":
        parts = [p._replace(rows=p.rows[tokens[p.tokens]], tokens=p.tokens[tokens[p.tokens]]) for p in self.parts]
        return TokenRows(parts, len(tokens), self.features, self._is_sketched)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """For a block that reads it several times."""
        self._kept = self.sketches() if self._is_sketched else self._bits()
        try:
            yield
        finally:
            self._kept = None

    def sketches(self) -> Array:
        """Of the shape `[tokens, rows of each, fields]`."""
        if self._kept is not None and self._is_sketched:
            return self._kept
        return self._joined([sketches_of(part.content, part.axes.order == HEADS_FIRST) for part in self.parts]).reshape(
            len(self.present), -1, fields.FIELDS
        )

    def arranged(self, arrays: list[Array]) -> Array:
        """From an array in the shape of each part's value: their elements in the order of this value's."""
        return self._joined(arrays).reshape(self.line.shape)

    def _bits(self) -> Array:
        return self._kept if self._kept is not None else self._joined([bits(part.content) for part in self.parts])

    def _joined(self, arrays: list[Array]) -> Array:
        rows = [part.axes.by_row(array)[part.rows] for part, array in zip(self.parts, arrays, strict=True)]
        whole = np.zeros(
            (len(self.present), rows[0].size // len(rows[0]) if len(rows[0]) else math.prod(rows[0].shape[1:])),
            rows[0].dtype,
        )
        whole[np.concatenate([part.tokens for part in self.parts])] = np.concatenate(
            [r.reshape(len(r), whole.shape[1]) for r in rows]
        )
        return whole


def has_rows(content: Content, axes: Axes, is_sketched: bool) -> bool:
    """Whether the dump holds enough to tell one of its tokens from another."""
    if not is_sketched:
        return content.saved
    return (
        (content.saved or content.rows is not None)
        and axes.leading < len(content.line.shape)
        and "complex" not in content.line.dtype
    )


def sketches_of(content: Content, is_heads_first: bool) -> Array:
    """Those of its rows, as recorded or from the tensor, with as many dimensions. All heads of a token are one row."""
    sketches = numbers(content.rows) if content.rows is not None else fields.sketch_array(numbers(content))
    if len(shape := content.line.shape) != 4:
        return sketches
    first, second = sketches[: shape[0] * shape[1]], sketches[shape[0] * shape[1] :]
    return second.reshape(shape[0], 1, shape[2], -1) if is_heads_first else first.reshape(*shape[:2], 1, -1)


def _summary_of_sketches(sketches: Array) -> Summary:
    summary = summary_of(np.ascontiguousarray(sketches[..., : fields.SUMS]), "float32")
    norm, nans = (
        float(np.linalg.norm(sketches[..., fields.NORM].astype(np.float64))),
        int(sketches[..., fields.NANS].sum()),
    )
    least, greatest = float(sketches[..., fields.LEAST].min()), float(sketches[..., fields.GREATEST].max())
    others = int(sketches[..., fields.LEFT_OUT].sum()) - nans
    return Summary(least, greatest, None, norm, nans, others, sketch=summary.sketch, sketch_norm=norm)


def unmatched(like: Content, reason: str) -> Content:
    """Stands for a value that cannot be compared token by token, so that it counts as unchecked."""
    line = fmt.ValueLine(like.line.id, (1,), "", like.line.device, status=fmt.SKIPPED, reason=reason)
    return Content(line, like.store)
