"""One validated configuration for every way in.

`options` defines it, `values` parses each option, `files` reads JSON, TOML and YAML, and `msprobe` translates that
tool's keys.
"""

from npu_probe.config.options import (
    ALERTS,
    QUANTITIES,
    Config,
    MonitorOptions,
    TorchairDump,
    WatchRule,
    make_config,
    make_torchair_dump,
)

__all__ = [
    "ALERTS",
    "QUANTITIES",
    "Config",
    "MonitorOptions",
    "TorchairDump",
    "WatchRule",
    "make_config",
    "make_torchair_dump",
]
