"""CANN's dump of the kernels behind one operator."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from npu_probe.errors import ConfigError

_CALLS = ("synchronize", "init_dump", "set_dump", "finalize_dump")
_REMEDY = "Use level 'L1' to record operators on any device."


def require_package() -> None:
    """The part of `require_runtime` that is safe at start-up: it neither imports torch_npu nor wakes a device."""
    if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is None:
        require_runtime()


def require_runtime() -> Any:
    """`torch_npu.npu`, if it can dump kernels here."""
    try:
        npu = importlib.import_module("torch_npu").npu
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "torch_npu"
        cause = "is not installed" if absent else f"cannot be imported ({error})"
        raise ConfigError(f"Level 'L2' dumps Ascend kernels through torch_npu, which {cause}. {_REMEDY}") from error
    if missing := [name for name in _CALLS if not hasattr(npu, name)]:
        raise ConfigError(f"Level 'L2' needs torch_npu.npu.{missing[0]}, which this torch_npu lacks. {_REMEDY}")
    if not npu.is_available():
        raise ConfigError(f"Level 'L2' needs an NPU, and torch_npu finds none. {_REMEDY}")
    return npu


class KernelDump:
    """The dump is one switch for the whole process, so the device is idle whenever it is turned."""

    def __init__(self, rank_folder: Path) -> None:
        self._npu = require_runtime()
        self.folder = rank_folder.resolve() / "kernels"
        self._file = self.folder.with_name("kernel_dump.json")

    def start(self) -> None:
        if not self._file.exists():
            self.folder.mkdir(exist_ok=True)
            settings = {"dump_list": [], "dump_path": str(self.folder), "dump_mode": "all", "dump_op_switch": "on"}
            self._file.write_text(json.dumps({"dump": settings}, indent=2), encoding="utf-8")
        self._npu.synchronize()
        self._npu.init_dump()
        self._npu.set_dump(str(self._file))
        self._npu.synchronize()

    def stop(self) -> None:
        try:
            self._npu.synchronize()
        finally:
            self._npu.finalize_dump()
        self._npu.synchronize()
