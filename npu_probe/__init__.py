"""Finds the PyTorch module or operator that gives wrong numbers.

The names are loaded on first use, so reading a dump does not import torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npu_probe import ascend as ascend
    from npu_probe import compat as compat
    from npu_probe.api import assert_close, compare
    from npu_probe.checking.references import register_reference
    from npu_probe.errors import ProbeError, ProbeWarning
    from npu_probe.interop.loading import load
    from npu_probe.monitoring.monitor import monitor
    from npu_probe.recording.probe import Probe, capture, flush, save
    from npu_probe.trace.align import align_trace

__version__ = "0.1.0"
__all__ = [
    "Probe",
    "ProbeError",
    "ProbeWarning",
    "align_trace",
    "assert_close",
    "capture",
    "compare",
    "flush",
    "load",
    "monitor",
    "register_reference",
    "save",
]

_HOMES = {
    "Probe": "recording.probe",
    "ProbeError": "errors",
    "ProbeWarning": "errors",
    "align_trace": "trace.align",
    "assert_close": "api",
    "capture": "recording.probe",
    "compare": "api",
    "flush": "recording.probe",
    "load": "interop.loading",
    "monitor": "monitoring.monitor",
    "register_reference": "checking.references",
    "save": "recording.probe",
}
_PACKAGES = ("ascend", "compat")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"npu_probe.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'npu_probe' has no attribute {name!r}")
    return getattr(import_module(f"npu_probe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_PACKAGES})


if os.environ.get("NPU_PROBE"):
    import_module("npu_probe.attach.startup").attach()
