"""The environment that preloads the vendor's ATB probe. docs/reference/ascend.md describes it.

Run as a module, it prints the shell code that hooks/load_atb_probe.sh evaluates.
"""

import contextlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import click

from npu_probe.config.values import nearest
from npu_probe.errors import ConfigError, DumpError, ProbeError, warn

_SEPARATORS = r"[\s:]"  # of LD_PRELOAD, which has no way to quote them
_LIBRARY = re.compile(r"libatb_probe_abi([01])\.so")
_LEAST_FREE = 2**31  # bytes. With no more than this, the library saves no tensor
_FIRST_ROUND = {
    "task": "tensor",
    "dump_enable": True,
    "exec_range": "0,0",
    "ids": "",
    "op_name": "",
    "save_child": False,
    "device": "",
    "filter_level": 1,
}
# A pattern for each value as JSON, and how to put that.
_RULES = {
    "task": ('"(tensor|statistics|all)"', '"tensor", "statistics" or "all"'),
    "dump_enable": ("true|false", "true or false"),
    "exec_range": (r'"(all|none|\d+,\d+(,\d+,\d+)*)"', '"all", "none", or first and last rounds, such as "0,2,8,9"'),
    "ids": (r'"(\d+(_\d+)*(,\d+(_\d+)*)*)?"', 'one string, such as "0,2_1"'),
    "op_name": ('".*"', 'one string, such as "word,lmhead"'),
    "save_child": ("true|false", "true or false"),
    "device": (r'"(\d+(,\d+)*)?"', 'one string, such as "0,1"'),
    "filter_level": ("[012]", "0, 1 or 2"),
}


def variables(output: Path, config: str | None, library: str | None) -> dict[str, str]:
    """Checks all three, and creates the output folder."""
    found = _find_library(library)
    output = Path(os.path.realpath(output))
    if not re.fullmatch(r"[A-Za-z0-9_./-]+", str(output)):
        raise ConfigError(
            f"The ATB probe would write nothing in {str(output)!r}: it takes only ASCII letters, digits, _, ., - and / "
            "in that path. Choose another output folder."
        )
    # The library ignores a configuration that is a link.
    file = Path(os.path.realpath(output / "atb_config.json" if config is None else _absolute(config)))
    if config is not None or file.exists():
        _check_config(file)
    try:
        output.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(file, "x", encoding="utf-8") as stream:
            os.fchmod(stream.fileno(), 0o644)
            json.dump(_FIRST_ROUND, stream, indent=2)
    except OSError as error:
        raise DumpError(f"Cannot write in {output}: {error.strerror}. Choose another output folder.") from None
    if shutil.disk_usage(output).free <= _LEAST_FREE:
        warn(f"The ATB probe saves no tensor while {output} has under 2 GiB free. Make room, or choose another folder.")
    if any(output.glob("atb_dump_data/data/*")):
        warn(f"{output} holds an ATB dump already, and the new one will mix with it. Choose another folder.")
    earlier = re.split(_SEPARATORS, os.environ.get("LD_PRELOAD", ""))
    others = [entry for entry in earlier if entry and not _LIBRARY.fullmatch(os.path.basename(entry))]
    return {
        "LD_PRELOAD": ":".join([_preloadable(found), *others]),
        "ATB_OUTPUT_DIR": str(output),
        "ATB_DUMP_CONFIG": str(file),
    }


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def _find_library(given: str | None) -> Path:
    home = os.environ.get("ATB_HOME_PATH", "")
    abi = re.search(r"cxx_abi_([01])/*$", home)
    path = _installed_folder() if given is None else _absolute(given)
    if path.is_dir():
        if abi is None:
            state = f"is {home!r}, which does not end in cxx_abi_0 or cxx_abi_1" if home else "is not set"
            raise ConfigError(f"ATB_HOME_PATH {state}. Source ATB's set_env.sh first, or name the library's file.")
        path /= f"libatb_probe_abi{abi[1]}.so"
    elif abi and (named := _LIBRARY.fullmatch(path.name)) and named[1] != abi[1]:
        raise ConfigError(f"{path} does not fit the ABI of ATB_HOME_PATH={home}. Name libatb_probe_abi{abi[1]}.so.")
    try:
        with open(path, "rb") as stream:
            magic = stream.read(4)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the ATB probe {path}: {error.strerror}. Check the path, or install a mindstudio-probe "
            "that includes it."
        ) from None
    if magic != b"\x7fELF":  # the loader would go on without it
        raise ConfigError(f"{path} is not a shared library. Name libatb_probe_abi0.so or libatb_probe_abi1.so.")
    return path


def _installed_folder() -> Path:
    spec = importlib.util.find_spec("msprobe")  # not imported, because that patches torch
    if spec is None or not spec.submodule_search_locations:
        raise ConfigError(
            f"The ATB probe comes with mindstudio-probe, which is not installed for {sys.executable}. Install it, "
            "or name the library: --atb-library for `npu-probe run`, --library for the shell hook."
        )
    return Path(next(iter(spec.submodule_search_locations)), "lib").absolute()


def _preloadable(library: Path) -> str:
    if not re.search(_SEPARATORS, str(library)):
        return str(library)
    if re.search(_SEPARATORS, tempfile.gettempdir() + library.name):
        raise ConfigError(f"LD_PRELOAD cannot hold the space or colon in {library}. Move it to a path with neither.")
    link = Path(tempfile.mkdtemp(prefix="npu_probe_atb_"), library.name)
    link.symlink_to(library)
    return str(link)


def _check_config(file: Path) -> None:
    """Read strictly, because the library parses the file itself."""
    try:
        settings = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read the ATB configuration {file}: {error}. Give a JSON file in UTF-8.") from None
    if file.stat().st_mode & 0o022:
        raise ConfigError(
            f"The ATB probe ignores {file} while others may write to it. Run: chmod go-w {shlex.quote(str(file))}"
        )
    if os.getuid() not in (0, file.stat().st_uid):
        raise ConfigError(f"The ATB probe ignores {file}, because it is another user's. Give a copy of your own.")
    if not isinstance(settings, dict):
        raise ConfigError(f"{file} holds a {type(settings).__name__}. It must map names to values.")
    for name, value in settings.items():
        if name not in _RULES:  # a newer library may know it
            warn(f"Unknown ATB option {name!r} in {file}. {nearest(name, _RULES)}")
        elif not re.fullmatch(_RULES[name][0], json.dumps(value)):
            raise ConfigError(f"ATB option {name!r} in {file} cannot be {json.dumps(value)}. Give {_RULES[name][1]}.")
    rounds = list(map(int, re.findall(r"\d+", settings.get("exec_range", ""))))
    if any(first > last for first, last in zip(rounds[::2], rounds[1::2], strict=True)):
        raise ConfigError(f"ATB option 'exec_range' in {file} has a first round after its last, so it selects nothing.")
    if not settings.get("dump_enable"):
        warn(f'ATB dumps nothing until "dump_enable" is true in {file}.')


def _as_shell(values: Mapping[str, str | None]) -> str:
    return "".join(f"unset {k}\n" if v is None else f"export {k}={shlex.quote(v)}\n" for k, v in values.items())


@click.command(add_help_option=False)  # the hook evaluates all that is printed
@click.option("--output", default=".")
@click.option("--config")
@click.option("--library")
def _print_shell_code(output: str, config: str | None, library: str | None) -> None:
    try:
        new = variables(_absolute(output), config, library)
    except ProbeError as error:
        raise click.ClickException(str(error)) from None
    undo = _as_shell({name: os.environ.get(name) for name in new})
    sys.stdout.buffer.write(os.fsencode(f"{_as_shell(new)}_npu_probe_atb_undo={shlex.quote(undo)}\n"))


if __name__ == "__main__":
    _print_shell_code(prog_name="source load_atb_probe.sh [--output DIR] [--config FILE] [--library PATH]")
