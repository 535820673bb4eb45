"""Summarises many tensors with one round of torch operators.

Each is copied, with one launch, to the start of a page in a zeroed arena. The operators reduce every page and block
on its own, so the results of the whole arena can be cut apart again. Zeros change no sum, count or hash. They would
change the least and greatest element, so a tensor's last, partial run of elements goes to the host as it is.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from npu_probe.summary import batches, layout, operators
from npu_probe.summary.batches import Batch, PendingSummary
from npu_probe.summary.definition import BLOCK, PAGE
from npu_probe.summary.model import Summary
from npu_probe.summary.partials import WIDE_UNSIGNED, Bytes, Partials, has_arithmetic

_MOST_BYTES = 16 << 20
_MOST_OPEN = 6  # each stream needs its own for each dtype, and a run may have dozens of streams
_RUN = 1024  # elements that share one least and one greatest
_RESULT_SHARE = 64  # the results are about this much smaller than the pages


class _Slot(NamedTuple):
    page: int
    elements: int
    sketched: slice  # its pages; for a shard, others that hold it as it lies in the larger tensor
    first_page: int  # of those, in the larger tensor
    tail: slice  # its last partial run, among the bytes of all tails


def _pages(count: int) -> int:
    return -(-count // PAGE)


def _capacity(dtype: torch.dtype) -> int:
    return min(operators.CHUNK, _MOST_BYTES // dtype.itemsize) // PAGE


def _pages_needed(tensor: torch.Tensor, box: layout.Box | None) -> int:
    spread = 0 if box is None else box.start % PAGE + layout.extent(tensor.shape, box.strides)
    return _pages(tensor.numel()) + _pages(spread)


def takes(tensor: torch.Tensor, box: layout.Box | None) -> bool:
    """A tensor that would fill most of an arena is as cheap to reduce where it lies."""
    dtype = tensor.dtype
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1  # in one of them, zero bits are not zero
    is_plain = has_arithmetic(dtype) and not is_float8 and dtype not in WIDE_UNSIGNED
    return is_plain and _pages_needed(tensor, box) <= _capacity(dtype) // 2


class Arena(Batch):
    """If the writer's thread closes it before it is full, it goes to the host as it is, and costs no launch."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(batches.allocate(torch.zeros, _capacity(dtype) * PAGE * dtype.itemsize, device))
        self.pages = 0
        self._dtype = dtype
        self._tails: list[slice] = []
        self._tail_bytes = 0
        self._reduction: operators.Reduction | None = None

    def add(self, tensor: torch.Tensor, box: layout.Box | None) -> _Slot:
        bits, count, width = layout.as_integers(tensor), tensor.numel(), tensor.itemsize
        elements, page = self.data.view(bits.dtype), self.pages
        self.pages += _pages_needed(tensor, box)
        start = page * PAGE
        elements[start : start + count].view(bits.shape).copy_(bits)
        sketched, first_page = slice(page, self.pages), 0
        if box is not None:
            sketched, (first_page, offset) = slice(page + _pages(count), self.pages), divmod(box.start, PAGE)
            elements.as_strided(bits.shape, box.strides, sketched.start * PAGE + offset).copy_(bits)
        tail = slice(self._tail_bytes, self._tail_bytes + count % _RUN * width)
        if count % _RUN:
            self._tails.append(slice((start + count - count % _RUN) * width, (start + count) * width))
            self._tail_bytes = tail.stop
        return _Slot(page, count, sketched, first_page, tail)

    def _complete(self, on_its_stream: bool) -> None:
        self.data = self.data[: self.pages * PAGE * self._dtype.itemsize]
        if on_its_stream and self.pages:
            reduction = operators.reduce(self.data.view(self._dtype), None, _RUN)
            self.data, self._reduction = reduction.joined(*(self.data[tail] for tail in self._tails)), reduction

    def finish(self, slot: _Slot, on_host: Callable[[Bytes], Summary], data: Bytes) -> Summary:
        dtype, reduction = self._dtype, self._reduction
        if reduction is None:
            return on_host(data[slot.page * PAGE * dtype.itemsize :][: slot.elements * dtype.itemsize])
        whole = reduction.partials(data)
        pages = slice(slot.page, slot.page + _pages(slot.elements))
        runs = slice(slot.page * PAGE // _RUN, (slot.page * PAGE + slot.elements) // _RUN)
        tail = _finite(data[len(data) - self._tail_bytes :][slot.tail], dtype)
        own = Partials(
            low=[whole.low[0][runs], tail],
            high=[whole.high[0][runs], tail],
            counts=[part[:, pages] for part in whole.counts],
            moments=[whole.moments[0][:, pages]],
            sketch=[whole.sketch[0][slot.sketched]],
            first_pages=[slot.first_page],
            hashes=[part[slot.page * PAGE * dtype.itemsize // BLOCK :] for part in whole.hashes],
            left_out=[part[slot.page * PAGE // BLOCK :] for part in whole.left_out],
        )
        return own.finish(dtype, slot.elements, reduction.constants.hashes_exactly)


def _finite(data: Bytes, dtype: torch.dtype) -> np.ndarray:
    if dtype is torch.bfloat16:
        values = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = data.view(str(dtype).removeprefix("torch."))
    return values[np.isfinite(values)]


def _count_open(device: torch.device) -> int:
    return sum(
        isinstance(each, Arena) and each.is_open and each.device == device for each in batches.open_batches.values()
    )


def add(tensor: torch.Tensor, box: layout.Box | None, on_host: Callable[[Bytes], Summary]) -> PendingSummary | None:
    """For a real tensor that the arena `takes`. None if it needs a new arena, and too many are open.

    `on_host` summarises its bytes, should they arrive unreduced.
    """
    key, needed = batches.key_for(tensor.device, tensor.dtype), _pages_needed(tensor, box)
    with batches.lock:
        arena = batches.open_batches.get(key)
        if isinstance(arena, Arena) and arena.pages + needed > _capacity(tensor.dtype):
            arena.close(on_its_stream=True)
        if not (isinstance(arena, Arena) and arena.is_open):
            if _count_open(tensor.device) >= _MOST_OPEN:
                return None
            arena = batches.open_batches[key] = Arena(tensor.dtype, tensor.device)
        finish = functools.partial(arena.finish, arena.add(tensor, box), on_host)
    return PendingSummary(arena, needed * PAGE * tensor.itemsize // _RESULT_SHARE, finish)
