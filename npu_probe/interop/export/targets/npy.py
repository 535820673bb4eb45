"""A .npy file for each value."""

from typing import Any

import numpy as np

from npu_probe.interop.export.output import Output, Steps, Tensor, step_folder
from npu_probe.storage.tensors import to_torch

_NUMPY_HAS = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def write(steps: Steps, output: Output) -> None:
    for records in steps:
        for tensor in output.tensors(records):
            name, array = f"{step_folder(records[0])}/{tensor.name}.npy", _array(tensor)
            with output.create(name) as file:
                np.save(file, array, allow_pickle=False)
            output.list_uses(tensor.uses, name, array.dtype.name)


def _array(tensor: Tensor) -> np.ndarray[Any, Any]:
    dtype, shape = tensor.value.dtype, tensor.value.shape
    if dtype in _NUMPY_HAS:
        return tensor.data.view(dtype).reshape(shape)
    if dtype == "complex32":
        return tensor.data.view(np.float16).astype(np.float32).view(np.complex64).reshape(shape)
    if dtype.startswith(("bfloat16", "float8")):
        return to_torch(tensor.data, dtype, shape).float().numpy()
    return tensor.data
