"""Reads back the elements that an indexed write such as `index_put_` has just written.

A decode step writes a few rows of a large cache and may never read them. The rows alone cost little to measure, and
do not depend on what the unused slots hold. Nothing here waits for a device.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from npu_probe.summary import chips, failures
from npu_probe.summary.layout import as_integers

SMALL_BYTES = 1 << 20  # a destination up to this size may be read whole

Arguments = Mapping[str, Any]
_MASKS = (torch.bool, torch.uint8)
_NOT_INDEXABLE = (torch.uint16, torch.uint32, torch.uint64)  # nor are the 8-bit floats, on most devices
_REDUCERS = {"index_add_", "index_reduce_", "scatter_add_", "scatter_reduce_"}


def _at_indices(target: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """`target[indices]`. The number of elements under a mask is known only on the host."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    masks = [(dim, index) for dim, index in given if index.dtype in _MASKS]
    if len(given) == len(masks) == 1 and target.nbytes <= SMALL_BYTES:  # on the CPU too, so that the two pair
        dim, mask = masks[0]
        mask = mask.to(target.device, torch.bool, non_blocking=True)
        return torch.where(mask.reshape(mask.shape + (1,) * (target.dim() - dim - mask.dim())), target, False)
    if masks and not target.is_cpu:
        return None
    moved = [
        None if index is None else index.to(target.device, non_blocking=target.device.type != "cpu")
        for index in indices
    ]
    found: torch.Tensor = torch.ops.aten.index.Tensor(target, moved)
    return found


def _put(target: torch.Tensor, arguments: Arguments) -> torch.Tensor | None:
    return _at_indices(target, arguments["indices"])


def _along_dim(target: torch.Tensor, arguments: Arguments) -> torch.Tensor | None:
    """Not `index_select`: `index_fill_` allows negative indices, on which that would abort a device's stream."""
    target = torch.atleast_1d(target)
    return _at_indices(target, [*[None] * (arguments["dim"] % target.dim()), arguments["index"].reshape(-1)])


def _scattered(target: torch.Tensor, arguments: Arguments) -> torch.Tensor:
    return target.gather(arguments["dim"], arguments["index"])


def _flat(target: torch.Tensor, arguments: Arguments) -> torch.Tensor:
    return target.take(arguments["index"])


# The indexed writers. torch_npu's skip indices that are out of range, which no read would.
READERS: dict[str, Callable[[torch.Tensor, Arguments], torch.Tensor | None] | None] = {
    **dict.fromkeys(("index_put_", "_index_put_impl_"), _put),
    **dict.fromkeys(("index_copy_", "index_add_", "index_fill_", "index_reduce_"), _along_dim),
    **dict.fromkeys(("scatter_", "scatter_add_", "scatter_reduce_"), _scattered),
    "put_": _flat,
    **dict.fromkeys(("scatter_update_", "npu_scatter_nd_update_")),
}


def read_back(op: str, target: torch.Tensor, arguments: Arguments) -> torch.Tensor | None:
    """A copy of what `op` has written to `target`, in the order of its indices, or None. Call under `unobserved`."""
    reader = READERS[op]
    if reader is None or chips.is_blocked(target):
        return None
    as_bits = target.dtype in _NOT_INDEXABLE or (target.is_floating_point() and target.itemsize == 1)
    source = as_integers(target) if as_bits else target
    if not chips.can_reduce(source.device, source.dtype):
        return None
    try:
        part = reader(source, arguments)
    except RuntimeError as error:  # as when there is no memory for the result
        failures.pass_on(error)
        return None
    return part.view(target.dtype) if as_bits and part is not None else part


def accumulates(op: str, arguments: Arguments) -> bool:
    """Whether the written elements depend on what was there before."""
    return op in _REDUCERS or bool(arguments.get("accumulate") or arguments.get("reduce"))
