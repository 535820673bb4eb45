"""`npu-probe run`."""

import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from npu_probe.ascend import atb as atb_probe
from npu_probe.attach import bootstrap
from npu_probe.attach.job import Job
from npu_probe.cli.output import say
from npu_probe.config import Config
from npu_probe.errors import ConfigError, DumpError
from npu_probe.storage.folder import process_folders

F = TypeVar("F", bound=Callable[..., Any])
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as in a shell
_HELP = {
    "dump_path": "Folder to write to.",
    "level": "mix, L0 (modules), L1 (operators), L2 (Ascend kernels) or debug.",
    "task": "statistics, tokens, tensor, structure or check.",
    "steps": "Steps to record, such as 0,4-6 or 0-9000:100.",
    "ranks": "Ranks to record, such as 0,4-6.",
    "include": "Glob on modules and operators to record.",
    "exclude": "Glob on those to leave out.",
    "tensors": "Glob on those to save in full.",
    "phases": "Any of forward,backward,optimizer.",
    "token_range": "First and last root call, such as 0-3.",
    "step_on": "auto, optimizer, forward or manual.",
    "skip_inside": "Glob on functions to leave out, such as a warm-up.",
    "on_nonfinite": "record, warn or raise.",
    "max_bytes": "Disk budget of each rank, such as 20GB.",
    "queue_bytes": "Memory for what waits to be written.",
    "max_tensor_bytes": "Larger values keep only their shape.",
    "overwrite": "Replace an earlier dump.",
    "enabled": "Start recording, or start paused.",
    "follow": "A dump with tensors, whose values the run takes over at each module.",
    "watch": "Glob on parameters and buffers whose changes to record.",
    "monitor": "true: follow gradients and optimizer state instead.",
    "torchair": "Have torchair dump: ge, fx or aclgraph.",
}
_REPEATABLE = ("steps", "ranks", "include", "exclude", "tensors", "phases", "skip_inside", "watch")


def _flag_for_each_option(command: F) -> F:
    for option in reversed(dataclasses.fields(Config)):
        name, text = option.name, _HELP.get(option.name)
        flag = f"--{name.replace('_', '-')}"
        if isinstance(option.default, bool):
            command = click.option(f"{flag}/--no-{flag[2:]}", name, default=None, help=text)(command)
        elif "parse" in option.metadata:
            flags = ("-o", "--output", flag) if name == "dump_path" else (flag,)
            command = click.option(*flags, name, multiple=name in _REPEATABLE, help=text)(command)
    return command


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--config", "-c", "file", metavar="FILE", help="JSON, TOML or YAML file of options. Flags beat it.")
@_flag_for_each_option
@click.option("--atb", is_flag=True, help="Preload the ATB probe. With no other option, record only that.")
@click.option("--atb-config", metavar="FILE", help="The ATB probe's JSON file. Implies --atb.")
@click.option("--atb-library", metavar="PATH", help="The ATB probe's library, or its folder. Implies --atb.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def run(
    variable: str | None,
    /,
    file: str | None,
    command: tuple[str, ...],
    atb: bool,
    atb_config: str | None,
    atb_library: str | None,
    **flags: Any,
) -> None:
    """Record COMMAND and its children, without editing them.

    \b
    npu-probe run -o runs/npu --level L0 -- torchrun --nproc-per-node 8 train.py
    """
    if not command[0]:
        raise ConfigError("The command is empty. Give a program, as in: -- python train.py")
    options = {name: (",".join(value) or None) if name in _REPEATABLE else value for name, value in flags.items()}
    target = file or (options["dump_path"] and os.path.join(options["dump_path"], "")) or variable
    if not target:
        raise ConfigError("No folder to write to. Give -o FOLDER, or --config with a file that sets `dump_path`.")
    job = Job(target, {name: value for name, value in options.items() if value is not None})
    if file and job.file is None:
        raise ConfigError(f"--config {file} is not a file. Give a JSON, TOML or YAML file, and a folder with -o.")
    config = job.config()
    with_atb = atb or atb_config is not None or atb_library is not None
    if not with_atb or file or variable or job.options.keys() - {"dump_path"}:
        _record_python(job, config)
    if with_atb:
        os.environ.update(atb_probe.variables(config.dump_path, atb_config, atb_library))
    _become(command)


def _record_python(job: Job, config: Config) -> None:
    if not config.overwrite and "RANK" not in os.environ and holds_dump(config):  # another rank may be ahead
        raise DumpError(f"{config.dump_path} already holds a dump. Choose another folder, or add --overwrite.")
    job.export()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (*bootstrap.__path__, os.environ.get("PYTHONPATH"))))


def holds_dump(config: Config) -> bool:
    return config.dump_path.is_dir() and any(any(folder.iterdir()) for folder in process_folders(config.dump_path))


def _become(command: tuple[str, ...]) -> None:
    """With no process in between, signals, the terminal and the exit code are the command's own."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        say(f"Error: cannot run {command[0]}: {error.strerror}. Give a program, as in: -- python train.py", True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)
