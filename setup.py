"""Builds the optional C kernel, and ships the hooks. The rest of the packaging is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    """Python reads .pth files only at the top of site-packages, where package data cannot go."""

    def run(self):
        super().run()
        # An editable wheel discards `build_lib`, and is packed from `install_lib`.
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(top)
        self.copy_file("hooks/npu_probe.pth", f"{top}/npu_probe.pth")
        if not self.editable_mode:
            self.mkpath(f"{top}/npu_probe/hooks")
            for script in glob("hooks/*.sh"):
                self.copy_file(script, f"{top}/npu_probe/hooks")


setup(
    cmdclass={"build_py": BuildWithHook},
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
