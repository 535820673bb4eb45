"""Decides, once for each device, whether the Triton kernel makes its summaries or torch's operators do."""

import os
import threading

import torch

from npu_probe.errors import warn
from npu_probe.summary import chips, constants, failures, fused, streams
from npu_probe.summary.layout import Box

_objections: dict[torch.device, str | None] = {}
_trying = threading.Lock()


def why_no_triton(device: torch.device) -> str | None:
    """None if the kernel is in use. The first answer compiles and tries it, and so waits for the device."""
    if device not in _objections:
        if streams.is_capturing(device):
            return "it cannot be tried inside a graph capture"
        with _trying:
            if device not in _objections:
                _objections[device] = why_triton_is_not_tried(device) or _try(device)
    return _objections[device]


def why_triton_is_not_tried(device: torch.device) -> str | None:
    if os.environ.get("NPU_PROBE_TRITON") == "0":
        return "NPU_PROBE_TRITON=0"
    if not fused.is_installed():
        return "Triton is not installed"
    return None if device.type in fused.TUNINGS and chips.is_recent(device) else "Triton does not support this chip"


def _try(device: torch.device) -> str | None:
    tables = constants.constants_for(device)
    try:
        fault = fused.trial(device, tables)
    except Exception as error:  # of any type, from a launcher that Triton has generated
        failures.pass_on(error)
        cause = str(error).partition("\n")[0]
        fault = f"the Triton kernel cannot be launched on {device} ({type(error).__name__}: {cause})"
    if fault is not None:
        warn(f"Summaries are made by torch's operators, which is slower: {fault}.")
    return fault


def triton_launch(tensor: torch.Tensor, box: Box | None, rows: bool = False) -> fused.Launch | None:
    """For a non-empty, real tensor on a device. None if it is left to torch's operators."""
    return None if why_no_triton(tensor.device) else fused.plan(tensor, box, rows)
