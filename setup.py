"""Builds the optional C kernel and short path, and ships the hooks. The rest of the packaging is in pyproject.toml."""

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


def extension(name, folder):
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob(f"{folder}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030A0000")],
        extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-fno-math-errno", "-fno-strict-aliasing"],
        libraries=["m"],
        py_limited_api=True,
        optional=True,  # without a compiler, torch operators and Python do the work
    )


setup(
    cmdclass={"build_py": BuildWithHook},
    ext_modules=[
        extension("npu_probe.summary._kernel", "npu_probe/summary/csrc"),
        extension("npu_probe._short_path", "npu_probe/recording/csrc"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
