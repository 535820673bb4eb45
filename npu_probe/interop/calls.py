"""The terms in which a foreign format describes a step."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from npu_probe.errors import DumpError
from npu_probe.storage.tensors import Bytes
from npu_probe.summary.model import Summary


class Remarks(Protocol):
    def note(self, message: str) -> None:
        """Something that the dump cannot show."""

    def damaged(self, problem: str) -> None:
        """Something that it should hold, and does not."""


@dataclass(eq=False)
class Stored:
    """A tensor in a foreign dump. Ports that hold the same object share one value."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    read: Callable[[], Bytes] | None = None  # its row-major bytes; raises DumpError
    reason: str | None = None  # why there is no `read`
    summary: Summary | None = None  # the format's own statistics, where it has no bytes
    maybe_bfloat16: bool = False  # the format writes bfloat16 as float32
    parameter: str | None = None  # its full name, if it is one


@dataclass(eq=False)
class Call:
    name: str
    module: str  # calls of two dumps are paired by this, and then in order
    op: str
    inputs: dict[str, Stored] = field(default_factory=dict)
    outputs: dict[str, Stored] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    kind: str = "op"
    parent: Call | None = None
    input_role: str = "activation"
    phase: str = "forward"
    source: tuple[str, int, str] | None = None  # file, line and code
    forward: Call | None = None
    flags: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()
    is_node: bool = True  # `module` names it alone. Otherwise it shares the module call that `parent` stands for


def unknown_inputs() -> dict[str, Stored]:
    """With these, the analysis lets a call inherit any error that came before it."""
    return {"inputs": Stored(reason="the dump does not hold this call's inputs")}


def lost(error: DumpError, remarks: Remarks) -> Stored:
    remarks.damaged(str(error))
    return Stored(reason=str(error))


def broken(path: Path, problem: object) -> DumpError:
    return DumpError(f"{path} cannot be read: {problem}. Copy it or dump it again.")


def item_size(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)


def read_elements(path: Path, offset: int, dtype: str, shape: tuple[int, ...]) -> Bytes:
    """Nothing is allocated unless the file really holds that much."""
    size = math.prod(shape) * item_size(dtype)
    try:
        with path.open("rb") as file:
            if min((offset, *shape)) < 0 or max(shape, default=0) >= 2**31:
                raise broken(path, f"its header gives an impossible size, {list(shape)}")
            if offset + size > os.fstat(file.fileno()).st_size:
                raise broken(path, f"it is too short for the {dtype}{list(shape)} that its header announces")
            data = np.fromfile(file, np.uint8, size, offset=offset)
    except OSError as error:
        raise broken(path, error.strerror) from None
    return data
