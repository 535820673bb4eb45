"""What a device can do, by its chip's name, and Ascend's private layouts.

Nothing is found out by trying: an operator that the chip lacks can end the launch queue that we share with the user.
"""

import functools
import re

import torch

from npu_probe.summary import streams

_RECENT_ASCEND = re.compile(r"Ascend(910B\d|910_93|950)")  # A2, A3 and 950. A bare "910B" is of the first generation
_EVERY_ASCEND = {torch.float32, torch.float16, torch.int32, torch.int8, torch.uint8, torch.bool}
_ONLY_RECENT_ASCEND = {torch.bfloat16, torch.int64}

_MOST_DIMENSIONS = 8  # that CANN's operators take
_ND = 2
_ROW_MAJOR = {-1, 0, 1, _ND, 27, 30, 35, 47}  # undefined, NCHW, NHWC, ND, NDHWC, NCDHW, NC and NCL


@functools.cache
def is_recent(device: torch.device) -> bool:
    """Whether it has the 64-bit integer operators of the fingerprint, and Triton supports it. Not so 310P and 910A."""
    name_of = getattr(getattr(torch, "npu", None), "get_device_name", None)
    return device.type != "npu" or name_of is None or _RECENT_ASCEND.match(name_of(device)) is not None


def can_reduce(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it has the operators that summarise this real dtype."""
    return device.type != "npu" or dtype in _EVERY_ASCEND or (dtype in _ONLY_RECENT_ASCEND and is_recent(device))


def is_blocked(tensor: torch.Tensor) -> bool:
    """Whether its storage has a private layout, such as FRACTAL_NZ, which its strides do not describe."""
    return (
        tensor.device.type == "npu"
        and hasattr(torch.ops.npu, "get_npu_format")
        and torch.ops.npu.get_npu_format(tensor) not in _ROW_MAJOR
    )


def unblocked(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy of it in the layout that torch shows. Only that may be sliced or viewed as bits."""
    if not is_blocked(tensor):
        return tensor
    if streams.is_capturing(tensor.device):
        raise NotImplementedError("a private layout such as FRACTAL_NZ cannot be converted inside a device graph")
    plain: torch.Tensor = torch.ops.npu.npu_format_cast(tensor, _ND)
    return plain


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements in the same order, `unblocked`, and flat if the device would refuse their dimensions."""
    tensor = unblocked(tensor)
    if tensor.device.type != "npu" or tensor.dim() + tensor.is_complex() <= _MOST_DIMENSIONS:
        return tensor
    if not tensor.is_contiguous():
        raise NotImplementedError(f"an NPU cannot copy a strided view of more than {_MOST_DIMENSIONS} dimensions")
    return tensor.view(-1)
