"""Attaches where the .pth file is not in effect, then runs the `sitecustomize` that this one hides."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)  # the command may also start the system's interpreter


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if os.environ.get("NPU_PROBE") and "npu_probe" not in sys.modules and sys.version_info >= _OLDEST_PYTHON:
        # By its place, because the command's Python may not have the package on its path.
        _run(importlib.machinery.PathFinder.find_spec("npu_probe", [os.path.normpath(f"{_HERE}/../../..")]))
    _run(importlib.machinery.PathFinder.find_spec("sitecustomize"))
