"""msprobe's Python API on top of ours: `from npu_probe.compat import PrecisionDebugger`."""

from npu_probe.ascend.torchair_dump import set_fx_dump_config, set_ge_dump_config
from npu_probe.compat.debugger import PrecisionDebugger, module_dump, module_dump_end
from npu_probe.compat.seeding import seed_all
from npu_probe.compat.single_comparator import SingleComparator
from npu_probe.compat.single_save import SingleSave
from npu_probe.errors import ProbeError

__all__ = [
    "PrecisionDebugger",
    "SingleComparator",
    "SingleSave",
    "module_dump",
    "module_dump_end",
    "seed_all",
    "set_fx_dump_config",
    "set_ge_dump_config",
]

_REPLACEMENTS = {
    "AclGraphDumper": "Record inside `npu_probe.capture`.",
    "PrecisionChecker": "Record with `torch.compile(model, backend='npu_probe')`, and compare with an eager dump.",
    "TrainerMon": "Use `npu_probe.monitor(model, optimizer, folder)`.",
    "TrainerMonitorV2": "Use `npu_probe.monitor(model, optimizer, folder)`.",
    "acl_save": "Use `npu_probe.save`.",
    "random_save": "Record at level L1: operators that draw random numbers have the flag 'random' and a source line.",
}


class NotOfferedError(ProbeError, ImportError):
    """Not an AttributeError, whose message `from ... import` would replace by its own."""


def __getattr__(name: str) -> object:
    if name in _REPLACEMENTS:
        raise NotOfferedError(f"npu_probe.compat has no {name}. {_REPLACEMENTS[name]}")
    raise AttributeError(f"module 'npu_probe.compat' has no attribute {name!r}")
