"""How much each dtype rounds, and when a float32 kernel may round like a narrower one."""

from collections.abc import Mapping
from typing import Any, Literal

# The unit roundoff: the largest relative error of one rounding to nearest.
ROUNDOFF = {
    "float64": 2.0**-53,
    "float32": 2.0**-24,
    "tf32": 2.0**-11,  # and Ascend's HF32
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float8_e4m3fn": 2.0**-4,
    "float8_e4m3fnuz": 2.0**-4,
    "float8_e5m2": 2.0**-3,
    "float8_e5m2fnuz": 2.0**-3,
}
_PARTS = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}

# The relative error of one healthy kernel. A narrow dtype rounds once, because kernels accumulate in float32.
# float32 and float64 accumulate in themselves, so their kernels differ by dozens or hundreds of roundings: in their
# summation order, and in how they approximate functions.
UNITS = ROUNDOFF | {"float64": 1e-13, "float32": 2e-6}
UNITS |= {name: UNITS[part] for name, part in _PARTS.items()}

# The root mean square of rounding errors, as a share of the unit roundoff.
TYPICAL_SHARE = 0.43
# A smaller factor between two runs' gradients is more likely a fault, such as another number of batches in the mean.
LEAST_LOSS_SCALE = 100.0


def is_discrete(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool"))


def real_dtype(dtype: str) -> str:
    """The dtype of a complex dtype's parts, and any other dtype itself."""
    return _PARTS.get(dtype, dtype)


def reduced_precision(kind: Literal["matmul", "convolution"], device: str, flags: Mapping[str, Any]) -> str | None:
    """The dtype to which such a kernel may round its float32 inputs under a dump's `flags`, or None if it may not."""
    device = device.partition(":")[0]
    if kind == "convolution":
        is_on = {"cuda": flags.get("cudnn_tf32"), "npu": flags.get("npu_conv_hf32", True)}.get(device)
        return "tf32" if is_on else None
    precision = flags.get("float32_matmul_precision")
    if precision == "medium":
        return "bfloat16"
    return "tf32" if precision == "high" or (device == "npu" and flags.get("npu_matmul_hf32")) else None
