"""Builds the optional C kernel. The rest of the packaging is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "npu_probe.summary._kernel",
            sources=sorted(glob("npu_probe/summary/csrc/*.c")),
            depends=sorted(glob("npu_probe/summary/csrc/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-fno-math-errno", "-fno-strict-aliasing"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # without a compiler, torch operators do the work
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
