"""Ascend's blocked layouts, back to the order that torch shows."""

import math

import numpy as np

from npu_probe.storage.tensors import Bytes

Shape = tuple[int, ...]
NCHW, NHWC, ND, NC1HWC0, FRACTAL_Z, FRACTAL_NZ = 0, 1, 2, 3, 4, 29
HWCN, NDHWC, NCDHW, NC, NCL = 16, 27, 30, 35, 47
PLAIN = frozenset({NCHW, NHWC, ND, HWCN, NDHWC, NCDHW, NC, NCL})


def can_unblock(layout: int, stored: Shape, original: Shape) -> bool:
    if layout == FRACTAL_NZ and len(stored) >= 4 and original:
        *batch, column_blocks, row_blocks, rows, columns = stored
        *original_batch, height, width = (1, *original) if len(original) == 1 else original
        fits = height <= row_blocks * rows and width <= column_blocks * columns
        return fits and math.prod(batch) == math.prod(original_batch)
    if layout == NC1HWC0 and len(stored) == 5:
        return _channel_axis(stored, original) is not None
    if layout == FRACTAL_Z and len(stored) == len(original) == 4:
        # The weight of a convolution with one group, in torch's order, NCHW.
        filters, channels, height, width = original
        *blocks, rows, columns = stored
        return bool(rows and columns) and blocks == [-(-channels // columns) * height * width, -(-filters // rows)]
    return False


def unblock(data: Bytes, item_size: int, layout: int, stored: Shape, original: Shape) -> Bytes:
    """Undoes the blocks, and cuts their padding off."""
    blocks = data.view(f"V{item_size}").reshape(stored)
    if layout == FRACTAL_NZ:
        *batch, column_blocks, row_blocks, rows, columns = stored
        height, width = (1, *original)[-2:]
        padded = np.moveaxis(blocks, -4, -2).reshape(*batch, row_blocks * rows, column_blocks * columns)
        plain = padded[..., :height, :width]
    elif layout == FRACTAL_Z:
        filters, channels, height, width = original
        _, filter_blocks, rows, columns = stored
        groups = -(-channels // columns)
        padded = blocks.reshape(groups, height, width, filter_blocks * rows, columns).transpose(3, 0, 4, 1, 2)
        plain = padded.reshape(filter_blocks * rows, groups * columns, height, width)[:filters, :channels]
    else:
        batches, groups, height, width, channels = stored
        axis = _channel_axis(stored, original)
        assert axis is not None
        padded = np.moveaxis(blocks, 1, 3).reshape(batches, height, width, groups * channels)
        plain = np.moveaxis(padded[..., : (*original, 1, 1)[axis] if len(original) > 1 else original[0]], 3, axis)
    return plain.flatten().view(np.uint8)


def _channel_axis(stored: Shape, original: Shape) -> int | None:
    """The header does not name the original layout. Where both fit it is NCHW, as torch's tensors are."""
    batches, groups, height, width, channels = stored
    full = (1, *original, 1, 1) if len(original) == 1 else (*original, 1, 1)[:4] if len(original) in (2, 4) else ()
    for axis in (1, 3) if full else ():
        if (*full[:axis], *full[axis + 1 :]) == (batches, height, width) and full[axis] <= groups * channels:
            return axis
    return None
