"""A summary from torch operators, for any device.

The device reduces each page and block to a few numbers, without ever branching on a value. The host combines
those in float64, which an NPU lacks.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from npu_probe.summary import definition, layout
from npu_probe.summary.constants import Constants, constants_for
from npu_probe.summary.definition import BLOCK, BUCKETS, MASK_ABOVE, MASK_BELOW, PAGE
from npu_probe.summary.model import Summary

# Elements handled at a time, which bounds the scratch memory. A device wants few launches, a CPU its cache.
CHUNK = 64 * PAGE
CPU_CHUNK = 2 * PAGE

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

# The outermost values that the sketch covers, as `clamp` needs them.
_COVERED = {
    dtype: (float(np.nextafter(kind(MASK_BELOW), kind(0))), float(np.nextafter(kind(MASK_ABOVE), kind(0))))
    for dtype, kind in ((torch.float32, np.float32), (torch.float64, np.float64))
}
# Scales stay this far inside the dtype's range, so that a device may divide by way of the reciprocal.
_SCALE_LIMIT = {torch.float32: 2.0**100, torch.float64: 2.0**900}

_Arrays = list[NDArray[Any]]


def has_arithmetic(dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return not str(dtype).endswith("_x2")  # two values packed into each element
    return dtype in (torch.bool, torch.uint8, *_SIGNED, *_WIDE_UNSIGNED)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Box(NamedTuple):
    """Where a tensor lies in a larger, row-major one."""

    strides: Sequence[int]
    start: int


@dataclasses.dataclass
class Reduction:
    """The device's results for one tensor, and what the host needs to finish them."""

    dtype: torch.dtype
    count: int
    constants: Constants
    first_pages: list[int] = dataclasses.field(default_factory=list)  # one for each "sketch" part
    data_blocks: list[int] = dataclasses.field(default_factory=list)  # in each "hashes" part; `left_out` follows them
    parts: list[tuple[str, torch.dtype, torch.Size]] = dataclasses.field(default_factory=list)
    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)  # the parts, if they are on a device
    # The parts, if they are on the CPU. Small tensors kept between chunks would fragment the heap, to several
    # times the size of the input.
    data: bytearray = dataclasses.field(default_factory=bytearray)

    def add(self, **parts: torch.Tensor) -> None:
        for name, tensor in parts.items():
            self.parts.append((name, tensor.dtype, tensor.shape))
            if tensor.is_cpu:
                self.data += tensor.numpy().tobytes()
            else:
                self.tensors.append(tensor)

    def finish(self, data: bytearray) -> Summary:
        """The summary, given the bytes of the parts."""
        parts: dict[str, _Arrays] = {}
        offset = 0
        for name, dtype, shape in self.parts:
            parts.setdefault(name, []).append(np.ndarray(shape, _name(dtype), data, offset))
            offset += shape.numel() * dtype.itemsize
        summary = Summary(reason=f"{_name(self.dtype)} has no arithmetic")
        if has_arithmetic(self.dtype):
            summary = _finish_statistics(self, parts)
            summary.sketch = _finish_sketch(parts.get("sketch", []), self.first_pages)
        if not self.constants.hashes_exactly:
            summary.reason = "no fingerprint: the device lacks exact 64-bit integer operators"
            return summary
        hashes = list(zip(parts.get("hashes", []), self.data_blocks, strict=True))
        summary.fingerprint = _finish_hash([sums[:split] for sums, split in hashes], self.count * self.dtype.itemsize)
        if summary.nan_count or summary.inf_count or summary.masked_count:
            summary.left_out = _finish_hash([sums[split:] for sums, split in hashes], self.count)
        return summary


def reduce(tensor: torch.Tensor, box: Box | None) -> Reduction:
    """Enqueues all the device's work for a real tensor."""
    reduction = Reduction(tensor.dtype, tensor.numel(), constants_for(tensor.device))
    bits = layout.as_integers(tensor)
    step = CPU_CHUNK if tensor.is_cpu else CHUNK
    for start in range(0, reduction.count, step):
        chunk = layout.flat_range(bits, start, min(start + step, reduction.count))
        _reduce_chunk(reduction, chunk, start // PAGE if box is None else None)
    if box is not None and reduction.count and has_arithmetic(tensor.dtype):
        for piece, start in layout.boxes(tensor, box.strides, box.start, step):
            _sketch_box(reduction, piece, Box(box.strides, start))
    return reduction


def _round_up(count: int) -> int:
    """To whole pages, or within the first page to whole blocks at any width."""
    return count + -count % (PAGE if count > PAGE else BLOCK)


def _as_floats(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype == torch.float64 else values.to(torch.float32)


def _is_covered(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(*_COVERED[x.dtype]) == x


def _reduce_chunk(reduction: Reduction, chunk: torch.Tensor, first_page: int | None) -> None:
    constants, dtype, count = reduction.constants, reduction.dtype, len(chunk)
    data = layout.as_bytes(chunk)
    padding = _round_up(count) - count
    if padding or data.storage_offset() % 4:
        data = torch.cat([data, constants.zeros[: padding * dtype.itemsize]])
    left_out = None
    if has_arithmetic(dtype):
        x = _as_floats(data.view(dtype)).view(-1, min(count + padding, PAGE))
        if dtype.is_floating_point:
            x, left_out = _measure_floats(reduction, x, count)
        else:
            _measure_integers(reduction, x, chunk)
        if first_page is not None:
            _sketch_pages(reduction, x, first_page)
    if constants.trial is not None:
        sums = constants.block_sums(data if left_out is None else torch.cat([data, left_out]))
        reduction.add(hashes=sums)
        reduction.data_blocks.append(len(data) // BLOCK)


def _measure_integers(reduction: Reduction, x: torch.Tensor, bits: torch.Tensor) -> None:
    # The wide unsigned types have no `amin`. With the top bit flipped, they sort as signed ones.
    wide_unsigned = reduction.dtype in _WIDE_UNSIGNED
    ordered = bits ^ torch.iinfo(bits.dtype).min if wide_unsigned else bits.view(reduction.dtype)
    reduction.add(low=ordered.amin(), high=ordered.amax(), moments=_moments(x[None]))


def _measure_floats(reduction: Reduction, x: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns x with zeros for what the sketch leaves out, and a byte for each element that says so."""
    if reduction.dtype.itemsize == 1 and x.numel() > count:
        x.view(-1)[count:].zero_()  # in float8_e8m0fnu, the padding's zero bits are not zero
    values = x.view(-1)[:count]
    largest = torch.finfo(x.dtype).max
    reduction.add(
        low=values.nan_to_num(largest, largest, largest).amin(),
        high=values.nan_to_num(-largest, -largest, -largest).amax(),
    )
    finite = x.nan_to_num(0.0, 0.0, 0.0)
    kept = finite * _is_covered(x)
    flags = torch.stack([x, finite, kept]) != x  # NaN, not finite, left out
    reduction.add(counts=flags.sum(2), moments=_moments(torch.stack([kept, finite - kept])))
    return kept, flags[2].view(-1).view(torch.uint8)


def _moments(x: torch.Tensor) -> torch.Tensor:
    """For each page: a scale, and the sum and sum of squares at that scale, where neither overflows nor vanishes."""
    limit = _SCALE_LIMIT[x.dtype]
    scale = x.abs().amax(2).clamp(1 / limit, limit)
    x = x / scale[:, :, None]
    return torch.stack([scale, x.sum(2), x.mul_(x).sum(2)], 2)


def _sketch_pages(reduction: Reduction, pages: torch.Tensor, first_page: int) -> None:
    constants, length = reduction.constants, pages.shape[1]
    signed = pages.index_select(1, constants.order[:length]) * constants.signs[:length]
    reduction.add(sketch=signed.view(len(pages), -1, BUCKETS).sum(1))
    reduction.first_pages.append(first_page)


def _sketch_box(reduction: Reduction, values: torch.Tensor, box: Box) -> None:
    """Sketches the pages of the larger tensor that the box touches, with zeros around it."""
    x = _as_floats(values)
    if values.is_floating_point():
        x = x.nan_to_num(0.0, 0.0, 0.0) * _is_covered(x)
    first_page, offset = divmod(box.start, PAGE)
    pages = x.new_zeros(_round_up(offset + layout.extent(x.shape, box.strides)))
    pages.as_strided(x.shape, box.strides, offset).copy_(x)
    _sketch_pages(reduction, pages.view(-1, min(len(pages), PAGE)), first_page)


def _finish_hash(sums: _Arrays, size: int) -> str:
    return definition.finish_fingerprint(np.concatenate([np.empty((0, 2), np.int64), *sums]), size)


def _finish_sketch(parts: _Arrays, first_pages: list[int]) -> bytes:
    total = np.zeros(BUCKETS)
    for pages, first_page in zip(parts, first_pages, strict=True):
        total += definition.finish_sketch(pages.astype(np.float64), first_page)
    return total.astype("<f4").tobytes()


def _finish_statistics(reduction: Reduction, parts: dict[str, _Arrays]) -> Summary:
    nan, not_finite, left_out = sum((part.sum(1) for part in parts.get("counts", [])), np.zeros(3, np.int64)).tolist()
    summary = Summary(
        norm=0.0, sketch_norm=0.0, nan_count=nan, inf_count=not_finite - nan, masked_count=left_out - not_finite
    )
    finite = reduction.count - not_finite
    if finite:
        moments = np.concatenate(parts["moments"], 1).tolist()  # what the sketch covers, then any masks
        norms = [math.hypot(*(scale * math.sqrt(squares) for scale, _, squares in pages)) for pages in moments]
        summary.sketch_norm, summary.norm = norms[0], math.hypot(*norms)
        mean = sum(scale * (total / finite) for pages in moments for scale, total, _ in pages)
        offset = 1 << (8 * reduction.dtype.itemsize - 1) if reduction.dtype in _WIDE_UNSIGNED else 0
        summary.min = low = min(part.item() for part in parts["low"]) + offset
        summary.max = high = max(part.item() for part in parts["high"]) + offset
        summary.mean = float(min(max(mean, low), high))  # rounding can carry it past them
    return summary
