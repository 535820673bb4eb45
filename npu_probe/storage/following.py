"""What a following run and the judge must agree on: which dumps can be followed, and which of their values.

A follower records its own value at each edge and goes on with the *leader's*, which it reads from the followed dump.
It does not list the values that it took, because `is_followed` tells that from the two dumps.
"""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu_probe.config import Config, make_config
from npu_probe.errors import ConfigError, DumpError
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.reader import Run, load
from npu_probe.storage.records import Record, Value

_INHERITED = (
    *("level", "steps", "ranks", "include", "exclude", "phases", "token_range", "skip_inside"),
    "max_tensor_bytes",
)


def open_leader(path: Path) -> Run:
    """The dump at `path`, if it can be followed."""
    try:
        run = load(path)
    except DumpError as error:
        raise DumpError(f"Cannot follow that dump. {error}") from None
    config = run.header().config
    has_tensors = config.get("task") == "tensor" or config.get("tensors")
    if config.get("monitor") or config.get("level") not in ("L0", "mix") or not has_tensors:
        command = shlex.join(["npu-probe", "run", "-o", str(path), "--overwrite", "--task", "tensor", "--level", "L0"])
        raise DumpError(f"Cannot follow {path}: it holds no tensors of modules. Record it with `{command} -- ...`.")
    return run


def make_capture_config(
    file: str | os.PathLike[str] | None, options: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Config:
    """`make_config`, where a following run records by default what its leader did."""
    config = make_config(file, options, defaults)
    if config.follow is None:
        return config
    if config.follow.resolve() == config.dump_path.resolve():
        raise ConfigError(f"`follow` and `dump_path` are both {config.follow}. Give the follower a folder of its own.")
    theirs = open_leader(config.follow).header().config
    inherited = {name: theirs.get(name) for name in _INHERITED} | {"task": "tensor"}
    if theirs.get("step_on") in ("optimizer", "forward"):
        inherited["step_on"] = theirs["step_on"]
    config = make_config(file, options, {**(defaults or {}), **inherited})
    if config.level not in ("L0", "mix") or config.task not in ("tensor", "statistics") or config.monitor:
        raise ConfigError("`follow` needs the values at the edges of modules. Leave out `level`, `task` and `monitor`.")
    return config


def leader_id(header: fmt.Header) -> str:
    """What tells a dump from others, also after it was copied. One process gives all its dumps one `run_id`."""
    return f"{header.run_id} {header.started} {header.config.get('dump_path')}"


def can_be_followed(record: Record) -> bool:
    """Whether it is a call of a module or of a traced function, or a stage of eager code."""
    return record.line.kind == "module" and not {fmt.GRAPH, fmt.KERNEL}.intersection(record.line.flags)


def is_stage_result(value: Value) -> bool:
    """Of a stage, only these are followed. Its inputs are known only once it has read them."""
    return value.path.startswith("output.")


def is_followed(leader: Value, shape: tuple[int, ...], dtype: str) -> bool:
    """Whether a follower takes this value for its own, which has the same path in the same call."""
    line = leader.content.line
    is_alike = line.shape == shape and is_discrete(line.dtype) == is_discrete(dtype)
    return is_alike and leader.content.saved and line.shard is None and line.status != fmt.UNINITIALISED
