"""Looks at torch and the devices for `npu-probe doctor`, in a process of its own: a broken driver may crash it.

Run as a module, it prints one line for each finding as soon as it is known.
"""

import importlib
import importlib.util
import json
import os
from collections.abc import Callable

MARK = "npu_probe finding: "


def _version(name: str) -> str:
    return str(importlib.import_module(name).__version__)


def _torch_npu() -> str:
    return _version("torch_npu") if importlib.util.find_spec("torch_npu") else "not installed"


def _summary_path() -> str:
    from npu_probe import short_path
    from npu_probe.summary.native import INSTRUCTION_SET

    if INSTRUCTION_SET is not None:
        slower = "" if short_path.AVAILABLE else "; recording is slower, because its short path in C was not built"
        return f"C kernel ({INSTRUCTION_SET}) on the CPU, torch operators on devices{slower}"
    reason = "NPU_PROBE_NATIVE=0" if os.environ.get("NPU_PROBE_NATIVE") == "0" else "the C kernel was not built"
    return f"torch operators, which are slower on the CPU: {reason}"


def _devices() -> str:
    import torch

    found = [f"cpu ({torch.backends.cpu.get_cpu_capability()})"]
    for kind in ("npu", "cuda"):
        backend = getattr(torch, kind, None)
        if backend is not None and backend.is_available():
            found += [f"{kind}:{index} ({backend.get_device_name(index)})" for index in range(backend.device_count())]
    return ", ".join(found)


CHECKS: dict[str, Callable[[], str]] = {
    "torch": lambda: _version("torch"),
    "summary": _summary_path,
    "torch_npu": _torch_npu,
    "devices": _devices,
}

if __name__ == "__main__":
    for label, check in CHECKS.items():
        try:
            finding = label, check(), True
        except Exception as error:
            finding = label, f"{type(error).__name__}: {error}", False
        print(f"\n{MARK}{json.dumps(finding)}", flush=True)
