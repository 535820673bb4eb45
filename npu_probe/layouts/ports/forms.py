"""One activation in another form: flattened, with the sequence before the batch, or as two terms of a sum."""

import math
from collections.abc import Callable, Hashable, Sequence

import msgspec
import numpy as np

from npu_probe.layouts.derived import Array, Derived, as_dtype, bits, numbers, summarised
from npu_probe.layouts.ports.cuts import Shape
from npu_probe.storage.records import Content
from npu_probe.summary.model import Summary, sketch_vector


def is_flattened(a: Shape, b: Shape) -> bool:
    """Whether one has the batch and the sequence of the other in one dimension."""
    flat, full = sorted((a, b), key=len)
    return (len(full) == len(flat) + 1 > 1 and flat == (full[0] * full[1], *full[2:])) or (
        len(a) == len(b) > 1 and a != b and 1 in (a[0], b[0]) and (a[0] * a[1], a[2:]) == (b[0] * b[1], b[2:])
    )


class Forms:
    """Makes each form of a value once, so that it is one value at all edges that it crosses."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Content] = {}

    def _once(self, key: Hashable, make: Callable[[], Content]) -> Content:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def unknown(self, content: Content, shape: Shape) -> Content:
        """A stand-in that says only that there is a value."""
        return self._once((content, shape, None), lambda: summarised(content, shape, Summary()))

    def reshaped(self, content: Content, shape: Shape) -> Content:
        def make() -> Content:
            if not content.saved:
                return summarised(content, shape, Summary() if content.borrowed else content.summary)
            made = Derived(content, shape, lambda: bits(content))
            if not content.borrowed:
                made.summary = content.summary
            return made

        return content if content.line.shape == shape else self._once((content, shape), make)

    def swapped(self, content: Content) -> Content:
        """With its first two dimensions exchanged."""
        first, second, *rest = content.line.shape
        shape = (second, first, *rest)
        if not content.saved:
            return self.unknown(content, shape)

        def put(into: Array, turned: Array) -> None:
            into[...] = turned.swapaxes(0, 1)

        key = content, "swapped"
        return self._once(key, lambda: Derived(content, shape, lambda: bits(content).swapaxes(0, 1), put))

    def summed(self, terms: Sequence[Content], near: Content) -> Content:
        """The sum of values of one size. It is to be compared with `near`, which lends it what sketches do not give."""
        last, shape = max(terms, key=lambda term: term.line.id), terms[0].line.shape

        def compute() -> np.typing.NDArray[np.generic]:
            return as_dtype(np.sum([numbers(term).reshape(shape) for term in terms], 0), last.line.dtype)

        if len(terms) == 1:
            return last
        if all(term.saved for term in terms):
            return self._once(tuple(terms), lambda: Derived(last, shape, compute))
        return self._once((*terms, near, "near"), lambda: summarised(last, shape, _summed_sketches(terms, near)))


def _summed_sketches(terms: Sequence[Content], near: Content) -> Summary:
    """Sketches add up, and norms and extremes do not. Those of `near` are scaled as the sketches differ."""
    contents = (*terms, near)
    if any(each.summary.nan_count or each.summary.inf_count for each in terms):
        return max((each.summary for each in terms), key=lambda summary: summary.nan_count or 0)
    sketches = [s for each in contents if not each.borrowed and (s := sketch_vector(each.summary)) is not None]
    if len(sketches) < len(contents):
        return Summary()
    total, theirs = np.sum(sketches[:-1], 0), near.summary
    norm = float(np.linalg.norm(total))
    factor = norm / float(np.linalg.norm(sketches[-1]) or math.inf)
    own = Summary(0.0, 0.0, 0.0, norm, 0, 0, sketch=total.astype("<f4").tobytes(), sketch_norm=norm)
    scaled = {name: (getattr(theirs, name) or 0) * factor for name in ("min", "max", "mean", "norm", "sketch_norm")}
    return msgspec.structs.replace(own, **scaled) if factor else own
