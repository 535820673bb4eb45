"""Translates msprobe's config.json into our options."""

import re
from collections.abc import Mapping
from typing import Any

from npu_probe.errors import ConfigError, warn

_RENAMED = {"rank": "ranks", "step": "steps", "dump_enable": "enabled"}
_TASK_SECTIONS = ("statistics", "tensor", "structure", "acc_check", "diff_check", "nan_check", "exception_dump")
# What these ask for, we always do: sources and structure, asynchronous writes, precise sums, every operator.
_ALWAYS_MET = ("extra_info", "async_dump", "precision", "risk_level", "custom_op_namespaces", "summary_mode")
_NOT_HONOURED = {
    "scope": "the calls outside that range are recorded too. Select with `list` instead",
    "slice": "whole tensors are recorded. Limit them with `max_tensor_bytes`",
    "request_id": "the rows of all requests are recorded",
    "bench_path": "every selected tensor is saved. Record statistics, compare, and then name the culprit in `list`",
    "diff_nums": "every selected tensor is saved",
}
_OTHER_TASKS = {
    "acc_check": "Record with task 'check' or 'tensor', and run `npu-probe replay`.",
    "diff_check": "Record both runs with task 'statistics', and run `npu-probe compare`.",
    "nan_check": "Use task 'statistics' with on_nonfinite 'raise'.",
    "overflow_check": "Use task 'statistics' with on_nonfinite 'raise'.",
    "exception_dump": "It is for MindSpore. Use task 'statistics'.",
}
_API_PREFIXES = ("Tensor", "Torch", "Functional", "NPU", "VF", "Aten", "Distributed", "MindSpeed", "Triton")
# We record ATen operators, and these functions run operators of other names.
_OPERATORS = {
    **dict.fromkeys(("linear", "matmul"), "aten.*mm"),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "aten.convolution*"),
    **{name: f"aten.*{name}*" for name in ("softmax", "log_softmax", "layer_norm", "batch_norm", "group_norm")},
    "scaled_dot_product_attention": "aten.*scaled_dot_product*",
    "cross_entropy": "aten.nll_loss*",
}


def is_msprobe_config(settings: Mapping[Any, Any]) -> bool:
    return any(key in settings for key in (*_RENAMED, *_TASK_SECTIONS, *_ALWAYS_MET, "load"))


def _load_options(section: object, where: str) -> dict[Any, Any]:
    """msprobe loads the inputs of the listed `modules`. Following takes every module's, and always records."""
    if not isinstance(section, dict) or not section.get("path"):
        raise ConfigError(f"The key 'load'{where} needs a `path`: a dump of npu_probe's, with tensors, to follow.")
    return {"follow": section["path"], "steps": section.get("step") or None, "ranks": section.get("rank") or None}


def translate(settings: Mapping[Any, Any], task: str | None, where: str) -> dict[Any, Any]:
    """`task` is the one given as an argument, which picks the section. Keys of ours pass through."""
    task = str(task or settings.get("task") or "statistics").lower()
    if task in _OTHER_TASKS:
        raise ConfigError(f"npu_probe has no task {task!r}{where}. {_OTHER_TASKS[task]}")
    options: dict[Any, Any] = _load_options(settings["load"], where) if settings.get("load") else {"level": "L1"}
    for key, value in settings.items():
        if key not in (*_TASK_SECTIONS, *_ALWAYS_MET, "load"):
            if _RENAMED.get(key) in settings:
                raise ConfigError(f"Both {key!r} and {_RENAMED[key]!r} are given{where}. Keep one.")
            options[_RENAMED.get(key, key)] = value
    section = settings.get(task) or {}
    if not isinstance(section, dict):
        raise ConfigError(f"The key {task!r}{where} must hold an object of msprobe's settings for that task.")
    for key, value in section.items():
        options |= _section_option(key, value, f" under {task!r}{where}")
    return options


def _section_option(key: str, value: Any, where: str) -> dict[str, Any]:
    if key in ("list", "tensor_list", "data_mode"):
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise ConfigError(f"msprobe's key {key!r}{where} cannot be {value!r}. Give a list of strings.")
        if key == "data_mode":
            return _data_mode(value, where)
        return {"include" if key == "list" else "tensors": [_pattern(name) for name in value]} if value else {}
    if key not in (*_NOT_HONOURED, *_ALWAYS_MET):
        raise ConfigError(f"Unknown key {key!r}{where}. Remove it, or use list, tensor_list or data_mode.")
    if value and key in _NOT_HONOURED:
        warn(f"msprobe's key {key!r}{where} is not honoured: {_NOT_HONOURED[key]}.")
    return {}


def _data_mode(modes: list[str], where: str) -> dict[str, Any]:
    if unknown := set(modes) - {"all", "forward", "backward", "input", "output"}:
        raise ConfigError(
            f"'data_mode'{where} cannot hold {min(unknown)!r}. Use all, forward, backward, input, output."
        )
    if "all" in modes:
        return {}
    if ("input" in modes) != ("output" in modes):
        warn(f"msprobe's key 'data_mode'{where} is honoured in part: blame needs inputs and outputs, so both are kept.")
    phases = [mode for mode in modes if mode in ("forward", "backward")]
    return {"phases": phases} if phases else {}


def _pattern(name: str) -> str:
    """msprobe matches substrings of names like `Module.fc.Linear.forward.0` and `Torch.relu.3.forward`."""
    parts = name.strip(".").split(".")
    if parts[0] in _API_PREFIXES and len(parts) > 1:
        function = parts[1].strip("_")
        return _OPERATORS.get(function, f"*.{function}*")
    path = re.sub(r"(\.[A-Z]\w*)?(\.(forward|backward|parameters_grad)(\.\d+)?)?$", "", ".".join(parts), count=1)
    if parts[0] != "Module":
        return f"*{path}*"
    return path.removeprefix("Module.") if path != ".".join(parts) else f"{'.'.join(parts[1:])}*"
