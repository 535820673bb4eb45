"""A summary from torch operators, for any device.

The device reduces each page and block to a few numbers, without ever branching on a value. It uses only operators
that every Ascend chip has, apart from those of the fingerprint.
"""

import dataclasses

import numpy as np
import torch

from npu_probe.summary import layout
from npu_probe.summary.constants import Constants, constants_for
from npu_probe.summary.definition import BLOCK, BUCKETS, MASK_ABOVE, MASK_BELOW, PAGE
from npu_probe.summary.layout import Box
from npu_probe.summary.model import Summary
from npu_probe.summary.partials import WIDE_UNSIGNED, Bytes, Partials, dtype_name, has_arithmetic

# Elements handled at a time, which bounds the scratch memory. A device wants few launches, a CPU its cache.
CHUNK = 64 * PAGE
CPU_CHUNK = 2 * PAGE

# The outermost values that the sketch covers, as `clamp` needs them.
_COVERED = {
    dtype: (float(np.nextafter(kind(MASK_BELOW), kind(0))), float(np.nextafter(kind(MASK_ABOVE), kind(0))))
    for dtype, kind in ((torch.float32, np.float32), (torch.float64, np.float64))
}
# Scales stay this far inside the dtype's range, so that a device may divide by way of the reciprocal.
_SCALE_LIMIT = {torch.float32: 2.0**100, torch.float64: 2.0**900}


@dataclasses.dataclass
class Reduction:
    """The device's results for one tensor, and what the host needs to finish them."""

    dtype: torch.dtype
    count: int
    constants: Constants
    run: int | None  # elements that share a least and a greatest; None for a whole chunk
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

    def joined(self, *more: torch.Tensor) -> torch.Tensor:
        """The bytes of a device's parts, and then `more`. The parts are given up."""
        tensors, self.tensors = self.tensors, []
        return torch.cat([*map(layout.as_bytes, tensors), *more])

    def partials(self, data: Bytes | bytearray) -> Partials:
        """Given the bytes of the parts."""
        found, offset = Partials(first_pages=self.first_pages), 0
        for name, dtype, shape in self.parts:
            getattr(found, name).append(np.ndarray(shape, dtype_name(dtype), data, offset))
            offset += shape.numel() * dtype.itemsize
        both = list(zip(found.hashes, self.data_blocks, strict=True))
        found.hashes, found.left_out = [sums[:split] for sums, split in both], [sums[split:] for sums, split in both]
        return found

    def finish(self, data: Bytes | bytearray) -> Summary:
        return self.partials(data).finish(self.dtype, self.count, self.constants.hashes_exactly)


def reduce(tensor: torch.Tensor, box: Box | None, run: int | None = None) -> Reduction:
    """Enqueues all the device's work for a real tensor."""
    reduction = Reduction(tensor.dtype, tensor.numel(), constants_for(tensor.device), run)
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


def _is_left_out(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(*_COVERED[x.dtype]) != x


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
    wide_unsigned = reduction.dtype in WIDE_UNSIGNED
    ordered = bits ^ torch.iinfo(bits.dtype).min if wide_unsigned else bits.view(reduction.dtype)
    runs = ordered.view(-1, reduction.run or len(ordered))
    reduction.add(low=runs.amin(1), high=runs.amax(1), moments=_moments(x[None]))


def _measure_floats(reduction: Reduction, x: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns x with zeros for what the sketch leaves out, and a byte for each element that says so."""
    if reduction.dtype.itemsize == 1 and x.numel() > count:
        x.view(-1)[count:].zero_()  # in float8_e8m0fnu, the padding's zero bits are not zero
    largest = torch.finfo(x.dtype).max
    not_finite, left_out = x.clamp(-largest, largest) != x, _is_left_out(x)
    runs, to_skip = (each.view(-1)[:count].view(-1, reduction.run or count) for each in (x, not_finite))
    reduction.add(low=runs.masked_fill(to_skip, largest).amin(1), high=runs.masked_fill(to_skip, -largest).amax(1))
    # Exact for a page. As int64, the device would first make a copy twice as large, and older chips have no such sum.
    reduction.add(counts=torch.stack([x != x, not_finite, left_out]).sum(2, dtype=torch.float32))
    kept = x.masked_fill(left_out, 0.0)
    reduction.add(moments=_moments(torch.stack([kept, x.masked_fill(not_finite, 0.0).sub_(kept)])))
    return kept, left_out.view(-1).view(torch.uint8)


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
        x = x.masked_fill(_is_left_out(x), 0.0)
    first_page, offset = divmod(box.start, PAGE)
    pages = x.new_zeros(_round_up(offset + layout.extent(x.shape, box.strides)))
    pages.as_strided(x.shape, box.strides, offset).copy_(x)
    _sketch_pages(reduction, pages.view(-1, min(len(pages), PAGE)), first_page)
