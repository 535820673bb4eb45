"""Runs the commands and the code of the READMEs, and looks for the output that they show."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, environment

ENGLISH, CHINESE = ((ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "README.zh-CN.md"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
INSTALL = "pip install ."  # test_packaging.py installs the project, into an environment of its own


def test_both_languages_have_the_same_code_figures_and_links():
    def figures(text):
        return sorted(re.findall(r"(?<![a-z\d])\d+(?:\.\d+)?", BLOCK.sub("", text)))

    def links(text):
        return [link for link in re.findall(r"\]\(([^)]+)\)", text) if not link.startswith("README")]

    assert BLOCK.findall(CHINESE) == BLOCK.findall(ENGLISH)
    assert figures(CHINESE) == figures(ENGLISH)
    assert links(CHINESE) == links(ENGLISH)
    assert "](README.zh-CN.md)" in ENGLISH and "](README.md)" in CHINESE


@pytest.mark.slow
def test_each_block_prints_the_verdict_below_it(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", TMPDIR=tmp_path)
    blocks = BLOCK.findall(ENGLISH)
    assert blocks
    for (language, code), (kind, shown) in zip(blocks[::2], blocks[1::2], strict=True):
        assert language in ("sh", "python") and kind == "text"
        if language == "python":
            commands = [[sys.executable, "-c", code]]
        else:
            commands = [shlex.split(line) for line in code.splitlines() if line != INSTALL]
        output = ""
        for command in commands:
            done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
            assert done.returncode == (command[1] == "compare"), done.stdout + done.stderr
            output += done.stdout
        printed = output.replace(f"{ROOT}{os.sep}", "").splitlines()
        assert [line for line in shown.splitlines() if line not in printed] == [], output
    assert (tmp_path / "runs/report.html").exists()
