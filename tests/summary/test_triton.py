"""Starts the checks that need Triton, each in a process that has one build of it on its path."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import vendor
from tests.ascend.real_torchair import wheel

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels only for Linux")]

# The interpreter takes 10 ms for a tile or a row. These have too many, or repeat what other cases show.
TOO_SLOW = (
    "beyond_the_integers or (every_path_gives and (70 or (triton-ascend and float16)))"
    " or (triton-ascend and (70001 or reshape or every_16))"
)


def run(folder, cache, *arguments, **variables):
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "PYTEST_"))}
    environment |= {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(cache), **variables}
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
    return result.stdout


def test_in_the_interpreter(tmp_path):
    selection = f"(triton-gpu or triton-ascend or Interpreted) and not ({TOO_SLOW})"
    arguments = "pytest", "tests/summary", "-q", "-p", "no:cacheprovider", "-k", selection
    output = run(vendor.triton(), tmp_path, *arguments, TRITON_INTERPRET="1")
    assert int(re.search(r"(\d+) passed", output)[1]) > 100  # a kernel that took nothing would only skip


def test_recording_on_the_stand_in(tmp_path):
    pytest.importorskip("tests.fake_npu")
    run(vendor.triton(), tmp_path, "tests.ascend.with_triton", str(wheel()), str(tmp_path), TRITON_INTERPRET="1")


def test_compiles_for_an_h100(tmp_path):
    run(vendor.triton(), tmp_path, "tests.summary.compile_kernel", "sm90")


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="triton-ascend has no wheel for this Python")
def test_lowers_for_a_910b(tmp_path):
    run(vendor.triton_ascend(), tmp_path, "tests.summary.compile_kernel", "ascend")
