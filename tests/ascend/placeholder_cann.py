"""Empty CANN libraries, with which the whole torch_npu imports, native code included, and finds no device."""

import os
import re
import subprocess

import pytest

from tests.ascend.real_torchair import wheel
from tests.support import IS_OLDER_TORCH, ROOT

EMPTY = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
RETURN_NULL = ("aclGetRecentErrMsg", "aclrtGetSocName")


def build(folder):
    """Returns the variables for a process that is to import torch_npu."""
    if IS_OLDER_TORCH:
        pytest.skip("torch_npu's native code is built for a newer torch")
    package = wheel() / "torch_npu"
    binaries = [*package.glob("_C*.so"), *package.glob("lib/*.so")]
    listing = subprocess.run(["nm", "-D", "-u", *binaries], capture_output=True, text=True, check=True).stdout
    names = set(re.findall(r" U ((?:acl|rt|Hccl|Msprof)\w+)$", listing, re.MULTILINE))
    source = "".join(f"long {name}(void) {{ return {0 if name in RETURN_NULL else 500000}; }}\n" for name in names)
    for library, text in {"ascendcl": source, **dict.fromkeys(EMPTY, "")}.items():
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{library}.so"]
        subprocess.run(command, input=text, text=True, check=True)
    return {"LD_LIBRARY_PATH": folder, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, wheel())))}
