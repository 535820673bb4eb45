"""Runs each command of docs/guide/symptoms.md, and looks for the output that it shows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, environment, needs_graph_taps

GUIDE = (ROOT / "docs/guide/symptoms.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", GUIDE, re.M | re.S))


@pytest.mark.slow
@pytest.mark.parametrize(
    "symptom", [pytest.param(each, marks=[needs_graph_taps] * ("compiled" in each)) for each in SECTIONS]
)
def test_recipe(tmp_path, symptom):
    for name in ("examples", "configs"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = environment(PATH=path, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    commands = "".join(re.findall(r"```console\n(.*?)```", SECTIONS[symptom], re.S)).split("$ ")[1:]
    assert commands
    for command, *shown in (each.splitlines() for each in commands):
        done = subprocess.run(shlex.split(command), cwd=tmp_path, env=variables, capture_output=True, text=True)
        output = done.stdout + done.stderr
        assert done.returncode == any(line.startswith(("DIVERGED", "NONFINITE", "MISMATCH")) for line in shown), output
        assert [line for line in shown if line not in output] == [], output
