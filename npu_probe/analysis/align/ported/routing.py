"""Shows the judge which experts a router chose, where one run has stacked experts and no edge holds the choice.

Rounding sends some tokens to other experts, and the judge allows for that only if it sees the flip.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.align.ported.edges import Calls
from npu_probe.layouts.derived import Derived, numbers
from npu_probe.layouts.ports.cuts import row_width
from npu_probe.layouts.ports.tree import activations, is_forward_call, own_parameters
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.records import Content, Record, Value

_USUAL_CHOICES = 2


class Routers:
    """A router is a module that gives one score for each matrix of a stacked weight beside it."""

    def __init__(self, sides: Sequence[Sequence[Record]]) -> None:
        self.unseen: set[str] = set()  # the modules whose routers' scores were not saved
        self._stacks: dict[Record | None, dict[int, int]] = defaultdict(dict)  # by parent: choices, by experts
        for record in (each for side in sides for each in side if is_forward_call(each)):
            for shape in (value.shape for value in own_parameters(record)):
                if len(shape) == 3 and row_width(shape, True):
                    chosen = (v.shape[-1] for v in activations(record.inputs) if is_discrete(v.dtype) and v.shape)
                    count = next((each for each in chosen if each < shape[0]), _USUAL_CHOICES)
                    self._stacks[record.parent][shape[0]] = self._stacks[record][shape[0]] = count

    def add_choices(self, calls: Calls) -> None:
        """Call it once the records have their edges."""
        mine, theirs = calls.records
        stacks = self._stacks.get(mine.parent) or self._stacks.get(theirs.parent)
        if not (stacks and mine.parent and mine.outputs and theirs.outputs and own_parameters(mine)):
            return
        a, b = mine.outputs[0].content, theirs.outputs[0].content
        count = stacks.get(a.line.shape[-1]) if a.line.shape == b.line.shape != () else None
        if count is None or any(is_discrete(value.dtype) for value in mine.outputs):
            return
        if not (a.saved and b.saved):
            self.unseen.add(mine.parent.module)
        elif a.summary.fingerprint != b.summary.fingerprint:
            # Kernels break ties as they like, so the two sides break them in opposite ways.
            mine.outputs.append(_choices(a, count, 1))
            theirs.outputs.append(_choices(b, count, -1))


def _choices(scores: Content, count: int, direction: int) -> Value:
    def compute() -> NDArray[np.int64]:
        experts = np.arange(scores.line.shape[-1], dtype=np.int64)[::direction]
        return np.sort(experts[np.argsort(-numbers(scores)[..., ::direction], kind="stable")[..., :count]])

    content = Derived(scores, (*scores.line.shape[:-1], count), compute)
    content.line = msgspec.structs.replace(content.line, dtype="int64")
    return Value("largest scores", content, "activation", False)
