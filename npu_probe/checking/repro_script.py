"""Runs one operator on inputs for which it gave a wrong result, and compares it with a float64 reference.

It needs torch, safetensors, and the .json and .safetensors files of its own name.
Exits 1 while the result is wrong, 0 once it is right, and 2 if the operator is not there.
"""

import argparse
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file


def decode(path: str, value: Any, device: str) -> Any:
    if isinstance(value, list):
        return [decode(path, each, device) for each in value]
    if isinstance(value, dict):
        return float(value["float"])
    if path == "device" and value not in (None, "cpu"):
        return torch.device(device)
    named = vars(torch).get(value[len("torch.") :]) if str(value).startswith("torch.") else None
    return named if isinstance(named, torch.dtype | torch.layout | torch.memory_format) else value


def laid_out(tensor: torch.Tensor, stride: list[int], offset: int, device: str) -> torch.Tensor:
    """The tensor with the strides that the kernel got. Memory between the elements is zero."""
    size = offset + 1 + sum(max(count - 1, 0) * step for count, step in zip(tensor.shape, stride, strict=True))
    memory = tensor.new_zeros(size)
    memory[torch.arange(size).as_strided(tensor.shape, stride, offset).flatten()] = tensor.flatten()
    return memory.to(device).as_strided(tensor.shape, stride, offset)


def is_right(
    result: torch.Tensor | None, expected: torch.Tensor | None, free: torch.Tensor | None, call: dict[str, Any]
) -> bool:
    """`free` marks the elements that have no right value, or more than one."""
    if result is None or expected is None:
        print(f"{call['result']!r} is {'absent' if result is None else 'there'}")
        return result is expected
    if call["dtype"] not in ("", str(result.dtype)):
        print(f"dtype {result.dtype}, expected {call['dtype']!r}")
        return False
    result = result.cpu()
    if result.shape != expected.shape:
        print(f"shape {list(result.shape)}, expected {list(expected.shape)}")
        return False
    same = ((result == expected.to(result.dtype)) | (result.isnan() & expected.isnan())).flatten()
    if free is not None:
        same |= free.expand_as(result).flatten()
    if result.is_complex():
        result, expected, same = torch.view_as_real(result), torch.view_as_real(expected), same.repeat_interleave(2)
    off = (result.double() - expected.double()).flatten().abs().masked_fill(same, 0)
    ordinary = expected.double().flatten().abs() < 1e9  # masks would hide the rest
    size = expected.double().flatten()[ordinary if ordinary.any() else ~same].norm()
    error = float(off[ordinary | ~off.isfinite() | ~ordinary.any()].norm() / size.clamp(min=1e-300))
    print(f"relative L2 error {error:.3g}, allowed {call['allowed']:.3g}; largest absolute error {off.max():.3g}")
    return error <= call["allowed"] and not (call["worst"] and off[call["worst"][0]] > call["worst"][1])


def main() -> int:
    call = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=call["device"].partition(":")[0])
    parser.add_argument("--import", dest="modules", action="append", default=[], help="what defines the operator")
    options = parser.parse_args()
    sys.path.append("")
    for module in ["torch_npu"] * options.device.startswith("npu") + options.modules:
        importlib.import_module(module)
    op: Any = torch.ops
    for part in call["op"].split("."):
        op = getattr(op, part, None)
    if not isinstance(op, torch._ops.OpOverload):
        parser.error(f"{call['op']!r} is not defined. Name the module that defines it with --import.")

    raw = load_file(Path(__file__).with_suffix(".safetensors"))
    tensors = {key: raw[key].view(decode("", dtype, "")).view(shape) for key, (dtype, shape) in call["dtypes"].items()}
    flat = {path: decode(path, value, options.device) for path, value in call["arguments"].items()}
    for path, place in call["inputs"].items():
        device = "cpu" if place["on"] == "cpu" != call["device"] else options.device
        flat[path] = laid_out(tensors[f"input:{path}"], place["stride"], place["offset"], device)
    arguments = {path: value for path, value in flat.items() if "." not in path}
    for name, index in sorted((path.split(".")[0], int(path.split(".")[1])) for path in flat if "." in path):
        arguments.setdefault(name, []).append(flat[f"{name}.{index}"])

    print(f"{call['op']!r} on {options.device!r}. Recorded: {call['finding']!r}")
    returned = op(**arguments)
    name, *indices = call["result"].split(".")
    result = (arguments | {"output": returned})[name]
    for index in map(int, indices):
        result = result[index] if index < len(result) else None
    key = f"expected:{call['result']}"
    right = is_right(result, tensors.get(key), tensors.get(f"{key}.free"), call)
    print("RIGHT" if right else "WRONG")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
