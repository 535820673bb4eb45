"""Writes GE and kernel dumps, which only a device can really make. It shares no code with the reader."""

import numpy as np
import torch

GE_TYPES = {torch.float32: 1, torch.float16: 2, torch.int64: 8, torch.bfloat16: 27}
ND, NC1HWC0, FRACTAL_Z, FRACTAL_NZ, NCL = 2, 3, 4, 29, 47


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, content):
    if isinstance(content, int):
        return varint(number * 8) + varint(content)
    return varint(number * 8 + 2) + varint(len(content)) + content


def blocked(tensor, layout):
    """Element by element, from the layouts' definitions. The padding is not zero, so that it shows if it leaks."""
    if layout == FRACTAL_NZ:
        *batch, rows, columns = tensor.shape
        stored = torch.full((*batch, -(-columns // 16), -(-rows // 16), 16, 16), 77, dtype=tensor.dtype)
        for row, column in np.ndindex(rows, columns):
            stored[..., column // 16, row // 16, row % 16, column % 16] = tensor[..., row, column]
        return stored
    if layout == NC1HWC0:
        batches, channels, height, width = tensor.shape
        stored = torch.full((batches, -(-channels // 16), height, width, 16), 77, dtype=tensor.dtype)
        for channel in range(channels):
            stored[:, channel // 16, :, :, channel % 16] = tensor[:, channel]
        return stored
    if layout == FRACTAL_Z:
        filters, channels, height, width = tensor.shape
        stored = torch.full((-(-channels // 16) * height * width, -(-filters // 16), 16, 16), 77, dtype=tensor.dtype)
        for n, c, h, w in np.ndindex(*tensor.shape):
            stored[(c // 16 * height + h) * width + w, n // 16, n % 16, c % 16] = tensor[n, c, h, w]
        return stored
    return tensor


def write_ge(folder, op_type, name, time, inputs, outputs, layout=ND, dims=None, groups=0):
    header, payload = field(1, b"2.0") + field(2, time) + field(6, name.encode()), b""
    for number, size_field, tensors in ((4, 5, inputs), (3, 6, outputs)):
        for tensor in tensors:
            used = layout if tensor.dim() > 1 else ND
            stored = blocked(tensor, used).contiguous()
            data = stored.view(-1).view(torch.uint8).numpy().tobytes() + bytes(32)  # the device pads its buffers
            shape, original = (field(1, b"".join(map(varint, each))) for each in (dims or stored.shape, tensor.shape))
            described = (
                field(1, GE_TYPES[tensor.dtype]) + field(2, used) + field(3, shape) + field(size_field + 2, groups)
            )
            header += field(number, described + field(size_field, len(data)) + field(size_field + 1, original))
            payload += data
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{op_type}.{name.replace('/', '_')}.{time}.2.{1706596912000000 + time}"
    path.write_bytes(len(header).to_bytes(8, "little") + header + payload)
    return path
