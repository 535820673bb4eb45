"""What many tests share."""

import os
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

ROOT = Path(__file__).parent.parent
IS_OLDER_TORCH = Version(version("torch")).release < (2, 13)  # docs/reference/status.md says what is missing there
needs_graph_taps = pytest.mark.skipif(IS_OLDER_TORCH, reason="this torch cannot hold our operators in a compiled graph")
FSDP_SUMS = Version(version("torch")).release < (2, 9)  # on gloo, it adds the ranks' gradients up and takes no mean
needs_fsdp_mean = pytest.mark.skipif(FSDP_SUMS, reason="this torch's FSDP2 gives wrong gradients on gloo")


def find(run, op=None, **fields):
    """The records whose operator's name holds `op`, and whose other fields are equal to those given."""
    return [
        record
        for record in run.records()
        if (op is None or op in record.op) and all(getattr(record, name) == value for name, value in fields.items())
    ]


def only(run, op=None, **fields):
    (record,) = find(run, op, **fields)
    return record


def environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **{k: str(v) for k, v in variables.items()}}


def run_script(folder, source, *arguments, check=True, **variables):
    """Run Python source in a process of its own, in `folder`."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source), encoding="utf-8")
    command = [sys.executable, str(script), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=environment(**variables), capture_output=True, text=True, timeout=600
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
