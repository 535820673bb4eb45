"""The C kernel under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import ROOT, environment

FLAGS = ["-O1", "-g", "-std=gnu11", "-fno-strict-aliasing", "-shared", "-fPIC", "-DPy_LIMITED_API=0x030A0000"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs gcc on Linux")
def test_seeded_layouts_show_no_bad_access_and_no_undefined_behaviour(tmp_path):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("gcc has no libasan")
    sources = sorted((ROOT / "npu_probe/summary/csrc").glob("*.c"))
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["gcc", *FLAGS, *SANITIZERS, include, *sources, "-lm", "-o", tmp_path / "_kernel.so"], check=True)
    command = [sys.executable, Path(__file__).with_name("fuzz_kernel.py"), tmp_path, "0", "2000"]
    variables = environment(LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")  # Python frees little at its exit
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert (done.returncode, done.stdout) == (0, "clean\n"), done.stderr
