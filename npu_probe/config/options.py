"""The options of a capture: one typed, validated configuration for every way in."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_probe.config import values as parse
from npu_probe.config.files import read_mapping
from npu_probe.config.msprobe import is_msprobe_config, translate
from npu_probe.config.values import Numbers, nearest
from npu_probe.errors import ConfigError

PHASES = ("forward", "backward", "optimizer")
DEFAULT_QUANTITIES = ("grad", "param", "exp_avg", "exp_avg_sq")
ACTIVATIONS = ("activation", "activation_grad")
# In the order in which a step makes them, so a cause stands before its effects.
QUANTITIES = (*ACTIVATIONS, "local_grad", "grad", "exp_avg", "exp_avg_sq", "sign_agreement", "ratio", "update", "param")
ALERTS = ("nonfinite", "spike", "vanished")


def _phases(value: object) -> tuple[str, ...]:
    return tuple(map(parse.choice(*PHASES), parse.listed(value))) or PHASES


def _quantities(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(parse.choice(*QUANTITIES), parse.listed(value)))) or DEFAULT_QUANTITIES


def _alerts(value: object) -> tuple[str, ...]:
    if isinstance(value, bool):
        return ALERTS if value else ()
    return tuple(map(parse.choice(*ALERTS), parse.listed(value)))


def _option(parser: Callable[[object], Any], default: Any = dataclasses.MISSING) -> Any:
    return field(default=default, metadata={"parse": parser})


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
    """What torchair or npugraph_ex is to dump. docs/reference/ascend.md explains each option."""

    dump: str = _option(parse.choice("ge", "fx", "aclgraph"))
    dump_mode: str = _option(parse.choice("all", "input", "output"), "all")
    dump_token: Numbers = _option(parse.graph_runs, Numbers())
    dump_layer: tuple[str, ...] = _option(parse.ge_names, ())
    fusion_switch_file: Path | None = _option(parse.file, None)
    op_list: tuple[str, ...] = _option(parse.name_parts, ())
    stage: str = _option(parse.choice("optimized", "original"), "optimized")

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
    """docs/reference/monitor.md explains each option."""

    interval: int = _option(parse.positive, 1)
    quantities: tuple[str, ...] = _option(_quantities, DEFAULT_QUANTITIES)
    modules: tuple[str, ...] = _option(parse.globs, ())
    alerts: tuple[str, ...] = _option(_alerts, ALERTS)
    spike_factor: float = _option(parse.factor, 8.0)
    capture_on_alert: int = _option(parse.how_often, 0)

    def __post_init__(self) -> None:
        if self.modules and not set(ACTIVATIONS) & set(self.quantities):
            object.__setattr__(self, "quantities", (*self.quantities, *ACTIVATIONS))


def _monitor(section: object) -> MonitorOptions | None:
    """`true` stands for an empty section."""
    if isinstance(section, Mapping):
        return MonitorOptions(**_parse_options(section, " in the section `monitor`", MonitorOptions))
    return MonitorOptions() if parse.switch(section) else None


@dataclass(frozen=True)
class WatchRule:
    """docs/reference/targeted.md explains each option."""

    parameter: str | None = _option(parse.glob, None)
    output_of: str | None = _option(parse.glob, None)
    until: str | None = _option(parse.glob, None)
    limit: int | None = _option(parse.positive, None)
    full: bool = _option(parse.switch, False)

    def __post_init__(self) -> None:
        if (self.parameter is None) == (self.output_of is None):
            raise ConfigError("Each entry of `watch` needs either `parameter` or `output_of`.")
        if self.until is not None and self.output_of is None:
            raise ConfigError("In `watch`, `until` works only with `output_of`. Leave it out.")


def _watch_rules(entries: object) -> tuple[WatchRule, ...]:
    """A word stands for an entry that holds only `parameter`."""
    sections = (each if isinstance(each, Mapping) else {"parameter": each} for each in parse.listed(entries))
    return tuple(WatchRule(**_parse_options(each, " in `watch`", WatchRule)) for each in sections)


@dataclass(frozen=True)
class Config:
    """docs/reference/recording.md explains each option."""

    dump_path: Path = _option(parse.folder)
    level: str = _option(parse.choice("mix", "L0", "L1", "L2", "debug"), "mix")
    task: str = _option(parse.choice("statistics", "tokens", "tensor", "structure", "check"), "statistics")
    steps: Numbers = _option(parse.numbers, Numbers())
    ranks: Numbers = _option(parse.numbers, Numbers())
    include: tuple[str, ...] = _option(parse.globs, ())
    exclude: tuple[str, ...] = _option(parse.globs, ())
    tensors: tuple[str, ...] = _option(parse.globs, ())
    phases: tuple[str, ...] = _option(_phases, PHASES)
    token_range: tuple[int, int] | None = _option(parse.token_range, None)
    step_on: str = _option(parse.choice("manual", "auto", "optimizer", "forward"), "manual")
    skip_inside: tuple[str, ...] = _option(parse.globs, ())
    on_nonfinite: str = _option(parse.choice("record", "warn", "raise"), "record")
    max_bytes: int | None = _option(parse.size, None)
    queue_bytes: int = _option(parse.size, 256 * 2**20)
    max_tensor_bytes: int = _option(parse.size, 2**30)
    overwrite: bool = _option(parse.switch, False)
    enabled: bool = _option(parse.switch, True)
    follow: Path | None = _option(parse.folder, None)
    watch: tuple[WatchRule, ...] = _option(_watch_rules, ())
    torchair: TorchairDump | None = _option(make_torchair_dump, None)
    monitor: MonitorOptions | None = _option(_monitor, None)

    def __post_init__(self) -> None:
        if self.task == "check" and self.level not in ("mix", "L1"):
            raise ConfigError(f"task 'check' judges operators, so it needs level 'mix' or 'L1', not {self.level!r}.")
        if self.task == "tokens" and self.level not in ("mix", "L0"):
            raise ConfigError(
                f"task 'tokens' works at the edges of modules. Give level 'mix' or 'L0', not {self.level!r}."
            )
        if self.task == "structure" and (self.tensors or self.on_nonfinite != "record"):
            raise ConfigError(
                "task 'structure' reads no data, so `tensors` and `on_nonfinite` cannot work. Use task 'statistics'."
            )

    def as_json(self) -> dict[str, Any]:
        """The options in a form that `make_config` accepts again."""
        return {name: _plain(value) for name, value in vars(self).items()}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, TorchairDump | MonitorOptions | WatchRule):
        return {name: _plain(inner) for name, inner in vars(value).items()}
    return str(value) if isinstance(value, Path | Numbers) else value


def _parse_options(
    options: Mapping[Any, Any],
    where: str,
    schema: type[Config | TorchairDump | MonitorOptions | WatchRule] = Config,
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
                raise ConfigError(f"Option {name!r}{where} cannot be {parse.brief(value)}. {error}") from None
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
