"""Tensors that are made of several ranks' parts: joined along a dimension, placed as declared, or added up.

With saved tensors the elements are computed when they are read. From statistics, the sketches of declared shards and of
terms add up. Other parts give only the whole's extremes, mean and norm.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from npu_probe.layouts.derived import Array, Derived, as_dtype, bits, numbers, summarised
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.arrays import known_elements
from npu_probe.storage.records import Content
from npu_probe.summary.definition import BUCKETS
from npu_probe.summary.model import Summary, sketch_vector

Shape = tuple[int, ...]
ADDABLE = ("float16", "bfloat16", "float32", "float64")
_EXACT_IN_SKETCH = ("float16", "bfloat16", "float32", "bool", "uint8", "int8", "int16", "int32", "int64")


class Whole(NamedTuple):
    """One rank's value, or one that several ranks' make up."""

    content: Content
    key: Hashable  # equal only if the bits are
    parts: tuple[tuple[int, Content], ...]  # with their ranks
    owners: Callable[[], Array] | None  # gives the rank of each element; None if they are sums over ranks

    @property
    def shape(self) -> Shape:
        return self.content.line.shape

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for rank, _ in self.parts})


def part(rank: int, content: Content) -> Whole:
    line, fingerprint = content.line, content.summary.fingerprint
    key = (line.shape, line.dtype, fingerprint, content.borrowed and line.stride) if fingerprint else content
    return Whole(content, key, ((rank, content),), lambda: np.broadcast_to(np.int32(rank), line.shape))


def joined(wholes: Sequence[Whole], dim: int, blocks: Shape = (1,)) -> Whole:
    """In their order. With several `blocks`, each holds a slice of as many fused tensors, whose sizes are as these."""
    first, contents = wholes[0].shape, _readable(wholes)
    shape = (*first[:dim], sum(whole.shape[dim] for whole in wholes), *first[dim + 1 :])

    def join(arrays: list[Array]) -> Array:
        ends = np.cumsum(blocks[:-1], dtype=int)
        cut = [np.split(array, ends * array.shape[dim] // sum(blocks), dim) for array in arrays]
        return np.concatenate([pieces[block] for block in range(len(blocks)) for pieces in cut], dim)

    return _of_slices(wholes, contents, shape, join, (dim, blocks))


def placed(wholes: Sequence[Whole], shape: Shape, offsets: Sequence[Shape]) -> Whole:
    """Of declared shards that tile the shape."""

    def join(arrays: list[Array]) -> Array:
        whole = np.empty(shape, arrays[0].dtype)
        for array, starts in zip(arrays, offsets, strict=True):
            whole[tuple(slice(at, at + size) for at, size in zip(starts, array.shape, strict=True))] = array
        return whole

    contents = [whole.content for whole in wholes]
    found = _of_slices(wholes, contents, shape, join, tuple(offsets))
    sketch = None if found.content.saved else _added_sketches(contents)
    if sketch is not None:
        summary = found.content.summary
        summary.sketch, summary.sketch_norm = sketch.astype("<f4").tobytes(), summary.norm
        if not is_discrete(contents[0].line.dtype):  # it tells only whether a parameter has kept its bits
            summary.fingerprint = hashlib.sha256(repr(found.key).encode()).hexdigest()
    return found


def added(wholes: Sequence[Whole], factor: float) -> Whole:
    """`factor` times their sum. From statistics its norm is an estimate, and its extremes are not known."""
    contents, like = _readable(wholes), wholes[0].content
    key = factor, *(whole.key for whole in wholes)
    parts, owners = _parts(wholes), wholes[0].owners if len(wholes) == 1 else None

    def compute() -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            total = numbers(contents[0]) * factor
            for content in contents[1:]:
                total += numbers(content) * factor
        return as_dtype(np.asarray(total), like.line.dtype).reshape(like.line.shape)

    if all(content.saved for content in contents):
        return Whole(Derived(like, like.line.shape, compute), key, parts, owners)
    summary = scaled(like.summary, factor) if len(wholes) == 1 else Summary()
    if (sketch := _added_sketches(contents)) is not None and not any(map(_is_box, contents)):
        summary.sketch, summary.nan_count, summary.inf_count = (factor * sketch).astype("<f4").tobytes(), 0, 0
        summary.norm = summary.sketch_norm = summary.norm or factor * float(np.linalg.norm(sketch))
    return Whole(summarised(like, like.line.shape, summary), key, parts, owners)


def scaled(summary: Summary, factor: float) -> Summary:
    """The statistics of `factor` times the value."""
    low, high, mean, norm = (x and x * factor for x in (summary.min, summary.max, summary.mean, summary.norm))
    return Summary(low, high, mean, norm, summary.nan_count, summary.inf_count, masked_count=summary.masked_count)


def _of_slices(
    wholes: Sequence[Whole], contents: list[Content], shape: Shape, join: Callable[[list[Array]], Array], how: Hashable
) -> Whole:
    like, labels = contents[0], [whole.owners for whole in wholes if whole.owners is not None]
    content: Content
    if all(each.saved for each in contents):
        content = Derived(like, shape, lambda: join([_bits(each, contents) for each in contents]))
    else:
        content = summarised(like, shape, _statistics(contents))
    owners = (lambda: join([label() for label in labels])) if len(labels) == len(wholes) else None
    return Whole(content, (how, *(whole.key for whole in wholes)), _parts(wholes), owners)


def _bits(content: Content, others: list[Content]) -> Array:
    """An empty shard does not show the width of its elements, so it takes that of the largest."""
    if content.size:
        return bits(content)
    return np.empty(content.line.shape, bits(max(others, key=lambda each: each.size)).dtype)


def _parts(wholes: Sequence[Whole]) -> tuple[tuple[int, Content], ...]:
    return tuple(itertools.chain.from_iterable(whole.parts for whole in wholes))


def _readable(wholes: Sequence[Whole]) -> list[Content]:
    """Their contents. A sketch holds up to 64 elements one by one, so such small parts are as good as saved."""
    contents = [whole.content for whole in wholes]
    if not all(content.saved or _is_spelt_out(content) for content in contents):
        return contents

    def spelt_out(content: Content) -> Array:
        elements = known_elements(content)
        assert elements is not None
        return as_dtype(elements, content.line.dtype)

    return [c if c.saved else Derived(c, c.line.shape, lambda c=c: spelt_out(c)) for c in contents]  # type: ignore[misc]


def _is_spelt_out(content: Content) -> bool:
    summary = content.summary
    is_exact = content.line.dtype in _EXACT_IN_SKETCH and max(summary.max or 0, -(summary.min or 0)) < 2**24
    is_own = not (content.borrowed or summary.left_out or _is_box(content))
    return content.size <= BUCKETS and is_exact and is_own and summary.sketch is not None and summary.min is not None


def _is_box(content: Content) -> bool:
    """Whether its sketch counts the elements by their places in a larger tensor."""
    return content.line.shard is not None and content.line.shard.kind == "box"


def _added_sketches(contents: Sequence[Content]) -> Array | None:
    """None if a part has no sketch in its own order, or elements that the sketch leaves out."""
    total = np.zeros(BUCKETS)
    for content in contents:
        sketch = sketch_vector(content.summary)
        if sketch is None or content.borrowed or content.summary.left_out:
            return None
        total += sketch
    return total


def _statistics(contents: Sequence[Content]) -> Summary:
    """Of all their elements together."""
    summaries = [content.summary for content in contents]
    if any(summary.nan_count is None or summary.norm is None for summary in summaries):
        return Summary()
    counts = [c.size - (s.nan_count or 0) - (s.inf_count or 0) for c, s in zip(contents, summaries, strict=True)]
    whole = Summary(
        norm=math.hypot(*(summary.norm or 0.0 for summary in summaries)),
        nan_count=sum(summary.nan_count or 0 for summary in summaries),
        inf_count=sum(summary.inf_count or 0 for summary in summaries),
        masked_count=sum(summary.masked_count for summary in summaries),
    )
    finite = [(summary, count) for summary, count in zip(summaries, counts, strict=True) if count]
    if not finite:
        return whole
    return msgspec.structs.replace(
        whole,
        min=min(summary.min or 0 for summary, _ in finite),
        max=max(summary.max or 0 for summary, _ in finite),
        mean=sum((summary.mean or 0.0) * count for summary, count in finite) / sum(counts),
    )
