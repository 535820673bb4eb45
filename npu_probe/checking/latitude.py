"""Results of a reference that are judged more strictly than the rest, or of which several forms are right."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

# "working": the call's rounding, and what perturbing its inputs changes. "own": one rounding of the result's dtype.
Precision = Literal["working", "own", "exact"]
FREE = ".free"  # added to a result's path, for the mask of the elements that a mended kernel may give otherwise


@dataclass(frozen=True)
class Latitude:
    """What a reference returns in place of a tensor, to say which results are right."""

    nearest: Callable[[Tensor], Tensor]  # from the recorded result to the right one that is most like it
    precision: Precision = "working"
    undefined: Tensor | None = None  # True where an element has no right value. It broadcasts to the result
    ties: Tensor | None = None  # True where `nearest` has a choice

    def blanked(self, result: Tensor) -> Tensor:
        """The result with zeros for its undefined elements, so that what they hold enters no norm."""
        if self.undefined is None:
            return result
        # No `where` or `masked_fill` takes every 8-bit float.
        wide = result.float() if result.is_floating_point() and result.itemsize == 1 else result
        return wide.masked_fill(self.undefined, 0).to(result.dtype)

    @property
    def free(self) -> Tensor | None:
        if self.undefined is None or self.ties is None:
            return self.ties if self.undefined is None else self.undefined
        return self.undefined | self.ties


def fixed(value: Tensor, precision: Precision = "working", undefined: Tensor | None = None) -> Latitude:
    """A result with one right value in each element that is defined."""
    return Latitude(lambda _: value, precision, undefined)
