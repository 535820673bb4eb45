"""Runs each command of docs/guide.md, and looks for the output that it shows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, environment, needs_graph_taps

SECTIONS = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", (ROOT / "docs/guide.md").read_text(), re.M | re.S))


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


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
        return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}

    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    linked = set()
    for page in pages:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked.add(target := (page.parent / file).resolve() if file else page)
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)
    assert set(pages[1:]) <= linked
