"""How much each dtype rounds."""

# The relative error of one rounding. For float32 and float64 it is some dozens of roundings: healthy kernels
# differ by that much in their summation order and in how they approximate functions.
UNITS = {
    "float64": 1e-13,
    "float32": 2e-6,
    "tf32": 2.0**-11,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float8_e4m3fn": 2.0**-4,
    "float8_e4m3fnuz": 2.0**-4,
    "float8_e5m2": 2.0**-3,
    "float8_e5m2fnuz": 2.0**-3,
}
UNITS |= {"complex128": UNITS["float64"], "complex64": UNITS["float32"], "complex32": UNITS["float16"]}


def is_discrete(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool"))
