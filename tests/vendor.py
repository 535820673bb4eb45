"""Other projects' wheels, unpacked outside the environment for use in subprocesses.

torch_npu would break `import torch` if it were installed, and msprobe patches torch for good. Megatron and
transformers import Triton wherever they find it, and triton-ascend has the same import name.
"""

import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

CACHE = Path(os.environ.get("NPU_PROBE_TEST_VENDOR", Path(__file__).parent.parent / ".vendor"))


def unpacked(*requirements):
    """The folder that holds these packages without their dependencies. It is fetched once, and named by the first."""
    folder = CACHE / f"{requirements[0].replace('==', '-')}-py{sys.version_info.minor}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        stamp = folder / ".requirements"
        if not stamp.exists() or stamp.read_text() != " ".join(requirements):
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
            subprocess.run([*install, "--target", str(folder), *requirements], check=True)
            stamp.write_text(" ".join(requirements))
    return folder


def msprobe():
    """With what it imports, so that it shares the environment's torch and NumPy."""
    needs = "absl-py contourpy cycler einops et-xmlfile fonttools kiwisolver matplotlib openpyxl pandas pillow protobuf"
    return unpacked(
        "mindstudio-probe==26.2.0", *f"{needs} psutil pyparsing python-dateutil pytz six tensorboard".split()
    )


def triton():
    return unpacked("triton==3.7.1")


def triton_ascend():
    return unpacked("triton-ascend==3.2.0", "pybind11")
