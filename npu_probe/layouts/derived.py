"""Values that no run has recorded as such: some rows of a tensor, its shards put together, or a sum of terms.

They stand in a record like any other, so the judge needs to know nothing of layouts. Their elements are computed each
time that they are read and never kept, so that memory holds one value at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from npu_probe.errors import DumpError
from npu_probe.storage import format as fmt
from npu_probe.storage.arrays import elements
from npu_probe.storage.geometry import row_major
from npu_probe.storage.records import Content
from npu_probe.storage.tensors import Bytes, to_torch
from npu_probe.summary.arrays import summarize_array
from npu_probe.summary.model import Summary

Array = NDArray[Any]


class Origin(NamedTuple):
    """The recorded value that a derived one was cut out of or turned from, so that an index can be told as its own."""

    whole: Content
    put: Callable[[Array, Array], None]  # writes an array of the derived shape, the second, into one of the whole's


class Derived(Content):
    """The elements that `compute` gives, as bits of the dtype of `like`, whose id, name and maker it takes too."""

    __slots__ = ("_compute", "origin")

    def __init__(
        self,
        like: Content,
        shape: Sequence[int],
        compute: Callable[[], Array],
        put: Callable[[Array, Array], None] | None = None,
    ) -> None:
        super().__init__(line_like(like, shape), like.store)
        self._compute, self.origin = compute, put and Origin(like, put)
        self._producer, self.producer_name = like._producer, like.producer_name
        del self.summary

    def __getattr__(self, name: str) -> Summary:
        """The summary, which is computed when it is first read."""
        if name != "summary":
            raise AttributeError(name)
        try:
            self.summary = summary_of(self._compute(), self.line.dtype)
        except DumpError as error:
            self.summary = Summary(reason=str(error))
        return self.summary

    @property
    def saved(self) -> bool:
        return True

    def raw(self) -> Bytes:
        return np.ascontiguousarray(self._compute()).reshape(-1).view(np.uint8)


def summarised(like: Content, shape: Sequence[int], summary: Summary) -> Content:
    """A value of which only the summary is known."""
    content = Content(msgspec.structs.replace(line_like(like, shape), summary=summary), like.store)
    content._producer, content.producer_name = like._producer, like.producer_name
    return content


def line_like(like: Content, shape: Sequence[int]) -> fmt.ValueLine:
    line = like.line
    status = line.status if line.status in (fmt.UNINITIALISED, fmt.UNVERIFIED) else fmt.MEASURED
    known: dict[str, Any] = {"producer": line.producer, "name": line.name, "carried": line.carried}
    return fmt.ValueLine(line.id, tuple(shape), line.dtype, line.device, row_major(shape), status=status, **known)


def bits(content: Content) -> Array:
    """A saved value in its shape, as opaque elements: to select, join or transpose."""
    raw = content.raw()
    assert raw is not None
    return raw.view(f"V{raw.nbytes // content.size if content.size else 1}").reshape(content.line.shape)


def numbers(content: Content) -> NDArray[np.floating[Any]]:
    """A saved real value in its shape, as float32 or wider: to compute with."""
    found = elements(content)
    assert found is not None
    stored = (found.stored.astype(np.uint32) << 16).view(np.float32) if found.is_bfloat16 else found.stored
    return stored.astype(np.result_type(stored, np.float32), copy=False).reshape(content.line.shape)


def as_dtype(array: NDArray[np.floating[Any]], dtype: str) -> Array:
    """The bits of these numbers in a torch dtype, rounded to nearest."""
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)
    words = np.ascontiguousarray(array, np.float32).view(np.uint32)
    rounded = (words + (0x7FFF + ((words >> 16) & 1))) >> 16
    return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)


def summary_of(array: Array, dtype: str) -> Summary:
    """Of elements that have the bits of this torch dtype."""
    if (summary := summarize_array(array, dtype)) is None:
        from npu_probe.summary.measure import summarize

        summary = summarize(to_torch(np.array(array).reshape(-1).view(np.uint8), dtype, (array.size,)))  # type: ignore[assignment]
    assert isinstance(summary, Summary)
    return summary
