"""Turns on the dumps of torchair and npugraph_ex. docs/reference/ascend.md describes them."""

import atexit
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from npu_probe.config import TorchairDump, make_config, make_torchair_dump
from npu_probe.errors import ConfigError, DumpError, ProbeError, warn

PathLike = str | os.PathLike[str]
# The first two are msprobe's names, so that scripts written for it find their files.
FOLDERS = {"ge": "msprobe_ge_dump", "fx": "msprobe_fx_dump", "aclgraph": "aclgraph_dump"}


def set_ge_dump_config(
    dump_path: PathLike = "",
    dump_mode: str = "all",
    fusion_switch_file: PathLike | None = None,
    dump_token: Iterable[int | str] | int | str | None = None,
    dump_layer: Iterable[str] | str | None = None,
    compiler_config: Any = None,
) -> Any:
    """A CompilerConfig, new or the given one, that dumps the GE graph's text and tensors under `dump_path`."""
    options = {
        "dump": "ge",
        "dump_mode": dump_mode,
        "fusion_switch_file": fusion_switch_file,
        "dump_token": dump_token,
        "dump_layer": dump_layer,
    }
    return _extended(compiler_config, make_torchair_dump(options, ""), dump_path)


def set_fx_dump_config(
    dump_path: PathLike = "", op_list: Iterable[str] | str | None = None, compiler_config: Any = None
) -> Any:
    """A CompilerConfig, new or the given one, that runs the FX graph eagerly and dumps it under `dump_path`."""
    return _extended(compiler_config, make_torchair_dump({"dump": "fx", "op_list": op_list}, ""), dump_path)


def npugraph_ex_dump_options(
    dump_path: PathLike = "", dump: str = "aclgraph", stage: str = "optimized", options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`options`, with what makes `torch.compile(backend="npugraph_ex")` dump under `dump_path`."""
    wanted = make_torchair_dump({"dump": dump, "stage": stage}, "")
    if options is not None and not isinstance(options, Mapping):
        raise ConfigError(f"`options` is a {type(options).__name__}. Give the dict that torch.compile would get.")
    if wanted.dump == "aclgraph" and options and options.get("force_eager"):
        raise ConfigError("With force_eager, npugraph_ex writes the FX dump instead. Give dump 'fx', or leave it out.")
    if (wanted.dump, wanted.stage) == ("aclgraph", "optimized") and options and options.get("super_kernel_optimize"):
        raise ConfigError("With super_kernel_optimize, npugraph_ex dumps nothing. Drop it, or give stage 'original'.")
    folder = _folder(dump_path, wanted)
    settings = _npugraph_ex_settings(wanted, folder)
    _require(_config_class("npugraph_ex")(), settings)
    prepare_folder(folder)
    return {**(options or {}), **settings}


def settings_for(config: Any, wanted: TorchairDump, folder: Path) -> dict[str, Any]:
    """The fields to set in this CompilerConfig of either backend, by dotted name. It is known to have them all."""
    settings = (_torchair_settings if hasattr(config, "debug") else _npugraph_ex_settings)(wanted, folder)
    _require(config, settings)
    return settings


def assign(config: Any, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        setattr(*_locate(config, name), value)


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = os.listdir(folder)
    except OSError as error:
        raise DumpError(f"Cannot use the folder {folder}: {error.strerror}. Choose another `dump_path`.") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise DumpError(f"Cannot write in {folder}. Choose another `dump_path`.")
    if not all(map(_is_of_another_rank, names)):
        warn(f"{folder} is not empty, so the new dump will mix with its files. Empty it, or choose another folder.")


def current_rank() -> int | None:
    """None for a process that is not part of a distributed job."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None


def _is_of_another_rank(name: str) -> bool:
    """That rank may be ahead of this one. If its files are old, it warns by itself."""
    named, rank = re.search(r"_rank_?(\d+)", name), current_rank()
    return named is not None and rank is not None and int(named[1]) != rank


def _folder(dump_path: PathLike, wanted: TorchairDump) -> Path:
    return make_config(None, {"dump_path": "." if dump_path == "" else dump_path}).dump_path / FOLDERS[wanted.dump]


def _extended(config: Any, wanted: TorchairDump, dump_path: PathLike) -> Any:
    folder = _folder(dump_path, wanted)
    if config is None:
        config = _config_class("torchair")()
    elif not (hasattr(config, "debug") and hasattr(config, "dump_config")):  # torchair's class exists under two names
        raise ConfigError(
            f"`compiler_config` is a {type(config).__module__}.{type(config).__name__}, not an instance of "
            "torchair.CompilerConfig. For npugraph_ex, use npu_probe.ascend.npugraph_ex_dump_options."
        )
    settings = settings_for(config, wanted, folder)
    prepare_folder(folder)
    assign(config, settings)
    if config.debug.data_dump.type.value and config.dump_config.enable_dump.value == "1":
        warn("The FX dump replaces compilation, so this CompilerConfig makes no GE dump. Use a run for each.")
    return config


def _config_class(package: str) -> Any:
    cause: Exception | None = None
    try:
        import_module("torch_npu")  # it makes both packages importable
    except Exception as error:  # a missing CANN library shows as ImportError, OSError or RuntimeError
        cause = error
    try:
        return import_module(f"{package}.configs.compiler_config").CompilerConfig
    except Exception as error:
        if isinstance(cause, ModuleNotFoundError) and cause.name == "torch_npu":
            reason = "torch_npu, which contains it, is not installed. Install the release that matches your torch."
        elif cause is not None:
            reason = f"torch_npu fails to load ({cause}). Install CANN and source its set_env.sh."
        else:
            reason = f"this torch_npu cannot load it ({error}). Install what is missing, or a newer torch_npu."
        raise ProbeError(f"This dump needs {package}, but {reason}") from cause or error


def _locate(config: Any, name: str) -> tuple[Any, str]:
    *groups, field = name.split(".")
    for group in groups:
        config = getattr(config, group, None)
    return config, field


def _require(config: Any, names: Iterable[str]) -> None:
    if missing := [name for name in names if not hasattr(*_locate(config, name))]:
        raise ProbeError(f"This CompilerConfig has no {', '.join(missing)}. That dump needs a newer torch_npu.")


def _torchair_settings(wanted: TorchairDump, folder: Path) -> dict[str, Any]:
    """An option that was not given leaves the field as the user has set it."""
    settings: dict[str, Any]
    if wanted.dump == "fx":
        settings = {
            "debug.data_dump.path": str(folder),
            "debug.data_dump.filter": _node_filter(wanted.op_list) if wanted.op_list else None,
            "debug.data_dump.type": "npy",
        }
    elif wanted.dump == "aclgraph":
        settings = {
            "dump_config.dump_path": str(folder),
            "dump_config.data_dump_stage": wanted.stage,
            "dump_config.enable_dump": True,
        }
    else:
        settings = {
            "fusion_config.fusion_switch_file": wanted.fusion_switch_file and str(wanted.fusion_switch_file),
            "debug.graph_dump.path": str(folder),
            "debug.graph_dump.type": "txt",
            "dump_config.dump_path": str(folder),
            "dump_config.dump_mode": wanted.dump_mode,
            "dump_config.dump_step": str(wanted.dump_token).replace(",", "|") if wanted.dump_token.ranges else None,
            "dump_config.dump_layer": " ".join(wanted.dump_layer) or None,
            "dump_config.enable_dump": True,
        }
    return {name: value for name, value in settings.items() if value is not None}


def _npugraph_ex_settings(wanted: TorchairDump, folder: Path) -> dict[str, Any]:
    if wanted.dump == "ge":
        raise ConfigError("npugraph_ex builds no GE graph. Give dump 'aclgraph' or 'fx'.")
    if wanted.op_list:
        raise ConfigError("npugraph_ex cannot select operators. Leave `op_list` out.")
    how = {"force_eager": True} if wanted.dump == "fx" else {"data_dump_stage": wanted.stage}
    return {"data_dump_dir": str(folder), **how, "dump_tensor_data": True}


def _node_filter(parts: tuple[str, ...]) -> Callable[[Any], Any]:
    """torchair wants the node or None. Only operators' names hold dots, so a part with one is looked for there."""

    def select(node: Any) -> Any:
        found = {part for part in parts if part.lower() in str(node.target if "." in part else node.name).lower()}
        _PART_MATCHED.update({part: part in found or _PART_MATCHED.get(part, False) for part in parts})
        return node if found else None

    return select


_PART_MATCHED: dict[str, bool] = {}  # over all graphs of the process: a part may be meant for only one of them


@atexit.register
def _report_unmatched_parts() -> None:
    if unmatched := [part for part, matched in _PART_MATCHED.items() if not matched]:
        warn(f"{unmatched} in `op_list` matched no node of any FX graph, so nothing was dumped for that.")
