"""The package works when it is installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def call(*command, cwd, **extra):
    # Git's variables are set inside a hook, and would point these commands at the real repository.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    variables |= extra
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, without what an earlier build left in it."""
    ignored = shutil.ignore_patterns(".git", ".*cache", ".hypothesis", ".ve*", "*.egg-info", "*.so", "build", "runs")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def install_and_run_demo(folder, requirement):
    """The new environment borrows this one's libraries. A path in a .pth file does not bring its editable installs."""
    home = folder / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    packages = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder).strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    call(python, "-m", "pip", "install", *flags, requirement, cwd=folder)
    kernel = call(
        python, "-c", "import npu_probe._short_path, npu_probe.summary._kernel as k; print(k.__file__)", cwd=folder
    )
    assert Path(kernel.strip()).is_relative_to(packages)
    imported = "import sys; print('npu_probe' in sys.modules, 'torch' in sys.modules)"
    assert call(python, "-c", imported, cwd=folder).split() == ["False", "False"]
    assert call(python, "-c", imported, cwd=folder, NPU_PROBE="unused").split() == ["True", "False"]
    output = call(home / "bin" / "npu-probe", "demo", "-o", folder / "demo", cwd=folder)
    assert "diverged" in output.lower() and "sigmoid" in output
    assert "environment" in (folder / "demo/target/rank0/records/00000.jsonl").read_text(encoding="utf-8")


def test_the_demo_runs_from_a_wheel(source, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # the wheel is built from the sdist
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"npu_probe", "npu_probe.pth"}
    assert "npu_probe/py.typed" in names
    assert {"npu_probe/hooks/load_atb_probe.sh", "npu_probe/hooks/unload_atb_probe.sh"} < set(names)
    install_and_run_demo(tmp_path, wheel)
    assert "C kernel (" in call(tmp_path / "environment/bin/npu-probe", "doctor", cwd=source)  # which has none built


@pytest.mark.exhaustive
def test_the_demo_runs_from_a_git_url(source, tmp_path):
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), ("commit", "-m", "Copy the working tree")):
        call("git", *settings, *command, cwd=source)
    install_and_run_demo(tmp_path, f"git+{source.as_uri()}")
