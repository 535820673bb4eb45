"""The options of a capture: one typed, validated configuration for every way in."""

import contextlib
import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from npu_probe.errors import ConfigError
from npu_probe.msprobe_config import is_msprobe_config, translate
from npu_probe.settings_file import read_mapping

PHASES = ("forward", "backward", "optimizer")
DEFAULT_QUANTITIES = ("grad", "param", "exp_avg", "exp_avg_sq")
ACTIVATIONS = ("activation", "activation_grad")
# In the order in which a step makes them, so a cause stands before its effects.
QUANTITIES = (*ACTIVATIONS, "local_grad", "grad", "exp_avg", "exp_avg_sq", "sign_agreement", "ratio", "update", "param")
ALERTS = ("nonfinite", "spike", "vanished")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass(frozen=True)
class Numbers:
    """A set of step or rank numbers, as inclusive ranges. No range means all."""

    ranges: tuple[tuple[int, int], ...] = ()

    def __contains__(self, number: int) -> bool:
        return not self.ranges or any(first <= number <= last for first, last in self.ranges)

    def __str__(self) -> str:
        return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in self.ranges) or "all"


def nearest(word: object, valid: Iterable[str]) -> str:
    """The end of an error message about a misspelt word."""
    names = list(valid)
    close = difflib.get_close_matches(str(word).lower(), [name.lower() for name in names], n=1, cutoff=0.5)
    guess = "".join(f"Did you mean {name!r}? " for name in names if name.lower() in close)
    return f"{guess}Valid: {', '.join(names)}."


def _items(value: object) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in re.split("[,\N{FULLWIDTH COMMA}]", value) if part.strip()]
    return list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]


def choice(*valid: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        for name in valid:
            if str(value).strip().lower() == name.lower():
                return name
        raise ValueError(nearest(value, valid))

    return parse


def numbers(value: object) -> Numbers:
    if isinstance(value, Numbers):
        return value
    if isinstance(value, str) and value.strip().lower() == "all":
        return Numbers()
    if isinstance(value, range) and value.step == 1 and value:
        value = f"{value.start}-{value.stop - 1}"
    ranges = []
    for item in _items(value):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", str(item))
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError('Give numbers from 0 up, or rising ranges, such as [0, "4-6"].')
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return Numbers(tuple(ranges))


def _token_range(value: object) -> tuple[int, int]:
    ends = [str(end).strip() for end in (re.split("[-,]", value) if isinstance(value, str) else _items(value))]
    if len(ends) != 2 or not all(end.isdecimal() for end in ends) or int(ends[0]) > int(ends[1]):
        raise ValueError("Give the first and the last root call, counted from 0, such as [0, 3].")
    return int(ends[0]), int(ends[1])


def _globs(value: object) -> tuple[str, ...]:
    items = _items(value)
    if not all(isinstance(item, str) for item in items):
        raise ValueError('Give a pattern in quotes or a list of them, such as ["*.mlp", "aten.mm"].')
    return tuple(items)


def _phases(value: object) -> tuple[str, ...]:
    return tuple(map(choice(*PHASES), _items(value))) or PHASES


def _quantities(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(choice(*QUANTITIES), _items(value)))) or DEFAULT_QUANTITIES


def _alerts(value: object) -> tuple[str, ...]:
    if isinstance(value, bool):
        return ALERTS if value else ()
    return tuple(map(choice(*ALERTS), _items(value)))


def _positive(value: object) -> int:
    if not str(value).strip().isdecimal() or int(str(value)) < 1:
        raise ValueError("Give a whole number from 1 up.")
    return int(str(value))


def _how_often(value: object) -> int:
    try:
        return int(str(value)) if str(value).strip().isdecimal() else int(_switch(value))
    except ValueError:
        raise ValueError("Give how often at most, or true for once.") from None


def _factor(value: object) -> float:
    with contextlib.suppress(ValueError):
        if 1 < float(str(value)) < float("inf"):
            return float(str(value))
    raise ValueError("Give a number above 1.")


def _size(value: object) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?)\s*([kmgt]i?)?b?", str(value).strip().lower().replace("_", ""))
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < 1:
        raise ValueError('Give a positive number of bytes, such as 1000000, "500MB" or "2GiB".')
    return int(value) if isinstance(value, Integral) else size


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("Give true or false.")
    return word in ("true", "yes", "on", "1")


def _folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("Give the path of a folder.")
    if re.search(r"[\x00-\x1f]", os.fspath(value)):  # what JSON and TOML make of "runs\new"
        raise ValueError("It holds a control character. Write a path with forward slashes.")
    return Path(os.path.expanduser(value)).absolute()  # absolute, because the run may change its directory


def _file(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.path.isfile(os.path.expanduser(value)):
        raise ValueError("Give the path of a file that exists.")
    return Path(os.path.expanduser(value)).absolute()


def _graph_runs(value: object) -> Numbers:
    return numbers(value.replace("|", ",") if isinstance(value, str) else value)


def _ge_names(value: object) -> tuple[str, ...]:
    names = _items(value.replace(" ", ",") if isinstance(value, str) else value)
    if not all(isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_/.]+", name) for name in names):
        raise ValueError('Give whole names from the graph text, such as ["Add_1"]: letters, digits, _, / and . only.')
    return tuple(names)


def _name_parts(value: object) -> tuple[str, ...]:
    parts = _items(value)
    if not all(isinstance(part, str) and re.fullmatch(r"[\w.]+", part) for part in parts):
        raise ValueError('Give parts of names, with no wildcards, such as ["addmm", "aten.relu"].')
    return tuple(parts)


def _option(parse: Callable[[object], Any], default: Any = dataclasses.MISSING) -> Any:
    return field(default=default, metadata={"parse": parse})


_KIND_OF_OPTION = {
    "dump_mode": "ge",
    "dump_token": "ge",
    "dump_layer": "ge",
    "fusion_switch_file": "ge",
    "op_list": "fx",
    "stage": "aclgraph",
}


@dataclass(frozen=True)
class TorchairDump:
    """What torchair or npugraph_ex is to dump. docs/torchair.md explains each option."""

    dump: str = _option(choice("ge", "fx", "aclgraph"))
    dump_mode: str = _option(choice("all", "input", "output"), "all")
    dump_token: Numbers = _option(_graph_runs, Numbers())
    dump_layer: tuple[str, ...] = _option(_ge_names, ())
    fusion_switch_file: Path | None = _option(_file, None)
    op_list: tuple[str, ...] = _option(_name_parts, ())
    stage: str = _option(choice("optimized", "original"), "optimized")

    def __post_init__(self) -> None:
        for name, kind in _KIND_OF_OPTION.items():
            if kind != self.dump and getattr(self, name) != getattr(TorchairDump, name):
                raise ConfigError(f"Option {name!r} works only with dump {kind!r}, not {self.dump!r}. Leave it out.")


def make_torchair_dump(section: object, where: str = " in the section `torchair`") -> TorchairDump:
    """A word stands for a section that holds only `dump`."""
    parsed = _parse_options(section if isinstance(section, Mapping) else {"dump": section}, where, TorchairDump)
    if "dump" not in parsed:
        raise ConfigError(f"Option 'dump' is missing{where}. Give ge, fx or aclgraph.")
    return TorchairDump(**parsed)


@dataclass(frozen=True)
class MonitorOptions:
    """docs/monitor.md explains each option."""

    interval: int = _option(_positive, 1)
    quantities: tuple[str, ...] = _option(_quantities, DEFAULT_QUANTITIES)
    modules: tuple[str, ...] = _option(_globs, ())
    alerts: tuple[str, ...] = _option(_alerts, ALERTS)
    spike_factor: float = _option(_factor, 8.0)
    capture_on_alert: int = _option(_how_often, 0)

    def __post_init__(self) -> None:
        if self.modules and not set(ACTIVATIONS) & set(self.quantities):
            object.__setattr__(self, "quantities", (*self.quantities, *ACTIVATIONS))


def _monitor(section: object) -> MonitorOptions | None:
    """`true` stands for an empty section."""
    if isinstance(section, Mapping):
        return MonitorOptions(**_parse_options(section, " in the section `monitor`", MonitorOptions))
    return MonitorOptions() if _switch(section) else None


@dataclass(frozen=True)
class Config:
    """docs/configuration.md explains each option."""

    dump_path: Path = _option(_folder)
    level: str = _option(choice("mix", "L0", "L1", "L2", "debug"), "mix")
    task: str = _option(choice("statistics", "tensor", "structure", "check"), "statistics")
    steps: Numbers = _option(numbers, Numbers())
    ranks: Numbers = _option(numbers, Numbers())
    include: tuple[str, ...] = _option(_globs, ())
    exclude: tuple[str, ...] = _option(_globs, ())
    tensors: tuple[str, ...] = _option(_globs, ())
    phases: tuple[str, ...] = _option(_phases, PHASES)
    token_range: tuple[int, int] | None = _option(_token_range, None)
    step_on: str = _option(choice("manual", "auto", "optimizer", "forward"), "manual")
    on_nonfinite: str = _option(choice("record", "warn", "raise"), "record")
    max_bytes: int | None = _option(_size, None)
    queue_bytes: int = _option(_size, 256 * 2**20)
    max_tensor_bytes: int = _option(_size, 2**30)
    overwrite: bool = _option(_switch, False)
    enabled: bool = _option(_switch, True)
    torchair: TorchairDump | None = _option(make_torchair_dump, None)
    monitor: MonitorOptions | None = _option(_monitor, None)

    def __post_init__(self) -> None:
        if self.task == "check" and self.level not in ("mix", "L1"):
            raise ConfigError(f"task 'check' judges operators, so it needs level 'mix' or 'L1', not {self.level!r}.")
        if self.task == "structure" and (self.tensors or self.on_nonfinite != "record"):
            raise ConfigError(
                "task 'structure' reads no data, so `tensors` and `on_nonfinite` cannot work. Use task 'statistics'."
            )

    def as_json(self) -> dict[str, Any]:
        """The options in a form that `make_config` accepts again."""
        return {name: _plain(value) for name, value in vars(self).items()}


def _plain(value: object) -> object:
    if isinstance(value, TorchairDump | MonitorOptions):
        return {name: _plain(inner) for name, inner in vars(value).items()}
    return str(value) if isinstance(value, Path | Numbers) else value


def _parse_options(
    options: Mapping[Any, Any],
    where: str,
    schema: type[Config | TorchairDump | MonitorOptions] = Config,
    also_valid: Iterable[str] = (),
) -> dict[str, Any]:
    parsers = {option.name: option.metadata["parse"] for option in dataclasses.fields(schema)}
    parsed = {}
    for name, value in options.items():
        if name not in parsers:
            raise ConfigError(f"Unknown option {name!r}{where}. {nearest(name, [*also_valid, *parsers])}")
        if value is not None:
            try:
                parsed[name] = parsers[name](value)
            except ConfigError as error:  # from a section, which has named the option
                raise ConfigError(f"Bad section{where}. {error}" if where else str(error)) from None
            except ValueError as error:
                raise ConfigError(f"Option {name!r}{where} cannot be {value!r}. {error}") from None
    return parsed


def make_config(
    file: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
    monitor: Mapping[str, Any] | None = None,
) -> Config:
    """Options beat the file, and the file beats the defaults of the way in. None means not given.

    `monitor` turns that section on, and its options beat those that the section has.
    """
    merged = _parse_options(defaults or {}, "")
    if file is not None:
        if not isinstance(file, str | os.PathLike):
            raise ConfigError(f"`config` is the path of a file, not a {type(file).__name__}. Pass options as keywords.")
        settings = read_mapping(Path(file))
        if Path(file).suffix.lower() == ".json" and is_msprobe_config(settings):
            settings = translate(settings, options.get("task"), f" in {file}")
        if settings.get("monitor", False) is None:  # how YAML reads an empty section
            settings = {**settings, "monitor": True}
        merged |= _parse_options(settings, f" in {file}")
    merged |= _parse_options(options, "", also_valid=monitor or ())
    if monitor is not None:
        section = merged.get("monitor") or MonitorOptions()
        merged["monitor"] = dataclasses.replace(section, **_parse_options(monitor, "", MonitorOptions))
    if "dump_path" not in merged:
        raise ConfigError("No folder to write to. Give `dump_path` as an argument or in the configuration file.")
    return Config(**merged)
