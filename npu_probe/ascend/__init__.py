"""The only code that touches torch_npu, torchair or ATB. Importing it loads none of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npu_probe.ascend.npugraph import patch_npugraph
    from npu_probe.ascend.torchair_dump import npugraph_ex_dump_options, set_fx_dump_config, set_ge_dump_config

__all__ = ["npugraph_ex_dump_options", "patch_npugraph", "set_fx_dump_config", "set_ge_dump_config"]

_HOMES = {
    "npugraph_ex_dump_options": "torchair_dump",
    "patch_npugraph": "npugraph",
    "set_fx_dump_config": "torchair_dump",
    "set_ge_dump_config": "torchair_dump",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'npu_probe.ascend' has no attribute {name!r}")
    return getattr(import_module(f"npu_probe.ascend.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
