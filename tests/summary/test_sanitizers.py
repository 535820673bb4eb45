"""The C code under AddressSanitizer and UndefinedBehaviorSanitizer."""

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


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs gcc on Linux"),
]


def build(sources, library):
    """Returns the environment in which Python can load it."""
    names = ("libasan.so", "libstdc++.so")  # the first has to find the second, or torch's exceptions abort
    runtimes = [subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip() for name in names]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("gcc has no libasan or libstdc++")
    include, files = f"-I{sysconfig.get_path('include')}", sorted((ROOT / sources).glob("*.c"))
    subprocess.run(["gcc", *FLAGS, *SANITIZERS, include, *files, "-lm", "-o", library], check=True)
    return environment(LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")  # Python frees little at its exit


@pytest.mark.parametrize("cases", [400, pytest.param(2000, marks=pytest.mark.exhaustive)])
def test_seeded_layouts_show_no_bad_access_and_no_undefined_behaviour(cases, tmp_path):
    variables = build("npu_probe/summary/csrc", tmp_path / "_kernel.so")
    command = [sys.executable, Path(__file__).with_name("fuzz_kernel.py"), tmp_path, "0", str(cases)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert (done.returncode, done.stdout) == (0, "clean\n"), done.stderr


@pytest.mark.exhaustive
def test_the_short_path_touches_no_freed_object(tmp_path):
    variables = build("npu_probe/recording/csrc", tmp_path / "_short_path.so")
    source = f"""if True:
        import sys, pytest, npu_probe
        npu_probe.__path__.insert(0, {str(tmp_path)!r})
        import npu_probe._short_path
        assert npu_probe._short_path.__file__.startswith(npu_probe.__path__[0])
        sys.exit(pytest.main(["-qsx", "tests/recording/test_short_path.py", "-k", "awkward or threads or checkpoint"]))
    """
    variables["PYTHONMALLOC"] = "malloc"  # or the sanitizer would not see objects die
    done = subprocess.run(
        [sys.executable, "-c", source], env=variables, cwd=ROOT, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
