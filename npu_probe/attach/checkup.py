"""Looks at torch and the devices for `npu-probe doctor`, in a process of its own: a broken driver may crash it.

Run as a module, it prints one line for each finding as soon as it is known.
"""

import importlib
import importlib.util
import json
import os
from collections.abc import Callable

MARK, PLAN = "npu_probe finding: ", "npu_probe checks: "


class CheckError(Exception):
    """A check has found a problem, which the message states."""


def _version(name: str) -> str:
    return str(importlib.import_module(name).__version__)


def _torch_npu() -> str:
    return _version("torch_npu") if importlib.util.find_spec("torch_npu") else "not installed"


def _summary_path() -> str:
    from npu_probe import short_path
    from npu_probe.summary.native import INSTRUCTION_SET

    if INSTRUCTION_SET is not None:
        slower = "" if short_path.AVAILABLE else "; recording is slower, because its short path in C was not built"
        on_devices = "torch operators"
        if importlib.util.find_spec("triton") and os.environ.get("NPU_PROBE_TRITON") != "0":
            on_devices = "Triton, if it passes its trial (see --device),"
        return f"C kernel ({INSTRUCTION_SET}) on the CPU, {on_devices} on devices{slower}"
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


def report(checks: dict[str, Callable[[], str]]) -> bool:
    """Prints the labels of the checks to come, and then each finding. Returns whether all are fine."""
    print(f"\n{PLAN}{json.dumps(list(checks))}", flush=True)
    are_fine = True
    for label, check in checks.items():
        try:
            finding = label, check(), True
        except CheckError as error:
            finding = label, str(error), False
        except Exception as error:
            finding = label, f"{type(error).__name__}: {error}", False
        print(f"\n{MARK}{json.dumps(finding)}", flush=True)
        are_fine &= finding[2]
    return are_fine


if __name__ == "__main__":
    report({"torch": lambda: _version("torch"), "summary": _summary_path, "torch_npu": _torch_npu, "devices": _devices})
