"""`npu-probe doctor`."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import click

import npu_probe
from npu_probe.attach import checkup
from npu_probe.attach.job import VARIABLE, Job
from npu_probe.cli.output import say
from npu_probe.cli.run import holds_dump
from npu_probe.errors import ConfigError

_PATIENCE = 120  # seconds
_DEVICE_PATIENCE = 600  # which includes compiling the Triton kernel
_LIBRARIES = ("numpy", "safetensors", "transformers", "triton", "triton-ascend", "deepspeed", "vllm", "sglang")
# With our own path: `python -m` would prefer a checkout in the working folder to the installed package.
_RUN_MODULE = (
    "import json, runpy, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)
_REMEDY = "Install npu-probe with that Python's pip, or use `npu-probe run`."


class Finding(NamedTuple):
    label: str
    text: str
    fine: bool = True


@click.command()
@click.option(
    "--device",
    is_flag=False,
    flag_value="auto",
    metavar="[NAME]",
    help="Also record on the first NPU or GPU, or on one such as npu:3, and check the results. About a minute.",
)
@click.pass_obj
def doctor(variable: str | None, device: str | None) -> None:
    """Show versions, devices and hooks, and whether NPU_PROBE would attach. Exits with 1 on a problem."""
    healthy = True
    sections = [_versions(), _checked("torch", _PATIENCE, checkup.__name__), _hooks(), _variable(variable)]
    if device is not None:
        sections.append(_checked("device", _DEVICE_PATIENCE, "npu_probe.device_checkup", device))
    for section in sections:
        for label, text, fine in section:
            say(f"{label:<13} {'' if fine else 'PROBLEM: '}{text}", colour=None if fine else "red")
            healthy &= fine
    sys.exit(0 if healthy else 1)


def _python(*command: str, variables: dict[str, str], patience: int = _PATIENCE) -> tuple[str, str]:
    """What the process printed, and how it ended."""
    try:
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=patience)
    except subprocess.TimeoutExpired as error:
        return (error.stdout or b"").decode(errors="replace"), f"hung for {patience} s"
    except OSError as error:
        return "", f"did not start ({error.strerror})"
    last_words = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
    return done.stdout.decode(errors="replace"), f"ended with code {done.returncode}. {last_words}".strip()


def _versions() -> Iterator[Finding]:
    yield Finding("npu_probe", f"{npu_probe.__version__} in {Path(npu_probe.__file__).parent}")
    yield Finding("python", f"{platform.python_version()} at {sys.executable}, on {platform.platform()}")
    installed = [f"{name} {found.version}" for name in _LIBRARIES for found in [*metadata.distributions(name=name)][:1]]
    yield Finding("libraries", ", ".join(installed))


def _checked(first_label: str, patience: int, *module_and_arguments: str) -> Iterator[Finding]:
    """The findings of a module that calls `checkup.report`."""
    # torch would load torch_npu by itself, and a fault of that would look like torch's.
    command = sys.executable, "-c", _RUN_MODULE, json.dumps(sys.path), *module_and_arguments
    output, ending = _python(*command, variables={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, patience=patience)
    to_come = [first_label]
    for line in output.splitlines():
        if line.startswith(checkup.PLAN):
            to_come = json.loads(line.removeprefix(checkup.PLAN))
        elif line.startswith(checkup.MARK):
            yield Finding(*json.loads(line.removeprefix(checkup.MARK)))
            to_come = to_come[1:]
    for index, label in enumerate(to_come):
        yield Finding(label, "not checked" if index else f"the process that checked it {ending}", False)


def _hooks() -> Iterator[Finding]:
    pythons = {"start-up hook": sys.executable}
    on_path = shutil.which("python") or shutil.which("python3")
    if on_path and Path(on_path).parent != Path(sys.executable).parent:
        pythons["on PATH"] = on_path
    for label, python in pythons.items():
        code = "import sys; print('npu_probe' in sys.modules)"
        output, _ = _python(python, "-c", code, variables={VARIABLE: "unused"})
        if output.split()[-1:] == ["True"]:
            yield Finding(label, f"npu_probe.pth is in effect for {python}")
        else:
            text = f"npu_probe.pth is not in effect for {python}, so {VARIABLE} would not attach there. {_REMEDY}"
            yield Finding(label, text, fine=python != sys.executable)
    backends = metadata.entry_points(group="torch_dynamo_backends", name="npu_probe")
    state = "is registered" if backends else "is not registered. Install npu-probe with pip."
    yield Finding("torch.compile", f'backend "npu_probe" {state}', bool(backends))


def _variable(value: str | None) -> Iterator[Finding]:
    if value is None:
        yield Finding(VARIABLE, "not set, so nothing attaches. Set it to a folder or a configuration file.")
        return
    try:
        config = Job(value).config()
    except ConfigError as error:
        yield Finding(VARIABLE, f"{value} would not attach. {error}", False)
        return
    folder = config.dump_path
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        yield Finding(
            VARIABLE, f"{value} would not attach: {existing} is not a writable folder. Choose another.", False
        )
    elif holds_dump(config) and not config.overwrite:
        text = f"{value} would not attach: {folder} already holds a dump. Choose another folder, or set `overwrite`."
        yield Finding(VARIABLE, text, False)
    else:
        options = f"level {config.level}, task {config.task}, steps {config.steps}, ranks {config.ranks}"
        paused = "" if config.enabled else ". It starts paused, because `enabled` is false"
        yield Finding(VARIABLE, f"{value} records into {folder} ({options}){paused}")
