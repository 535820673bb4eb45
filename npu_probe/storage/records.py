"""Records and values, as a reader sees them."""

from __future__ import annotations

import math
import weakref
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from npu_probe.storage.format import WATCH, CallLine, Collective, Shard, SourceLine, ValueLine, decode_argument
from npu_probe.storage.tensors import TensorSource, rebuild_view, to_torch
from npu_probe.summary.model import Summary

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt
    import torch

_NOT_MEASURED = Summary()


class Content:
    """A tensor's content at one moment. Every call that saw it shares this object."""

    __slots__ = (
        "_producer", "base", "borrowed", "line", "logits", "producer_name", "replaces", "rows", "store", "summary",
    )  # fmt: skip

    def __init__(self, line: ValueLine, store: TensorSource) -> None:
        self.line = line
        self.store = store
        self.summary = line.summary or _NOT_MEASURED
        self.base: Content | None = None
        self.borrowed = False  # the summary is the base's, whose elements stand in another order
        self.producer_name: str | None = None
        self._producer: weakref.ref[Record] | None = None
        self.replaces: Content | None = None  # what the memory held before an unseen write
        self.rows: Content | None = None  # with task "tokens": the sketches of its rows
        self.logits: Content | None = None  # and the best of its logits

    @property
    def producer(self) -> Record | None:
        """Valid while the caller holds the step's records. A strong link would be a cycle, and steps would pile up."""
        return None if self._producer is None else self._producer()

    @producer.setter
    def producer(self, record: Record | None) -> None:
        self._producer, self.producer_name = (None, None) if record is None else (weakref.ref(record), record.name)

    @property
    def size(self) -> int:
        return math.prod(self.line.shape)

    @property
    def saved(self) -> bool:
        return self.line.tensor is not None or (self.base is not None and self.base.line.tensor is not None)

    def raw(self) -> npt.NDArray[np.uint8] | None:
        """The bytes in row-major order."""
        if self.line.tensor is not None:
            return self.store.read(*self.line.tensor)
        if self.base is None or self.base.line.tensor is None:
            return None
        return rebuild_view(self.store.read(*self.base.line.tensor), self.base.line, self.line)


def _from_line(name: str) -> Any:
    return property(lambda value: getattr(value.content.line, name))


def _from_summary(name: str) -> Any:
    return property(lambda value: getattr(value.content.summary, name))


class Value:
    """One input or output of a call. A statistic that was not measured is None; `status` and `reason` say why."""

    __slots__ = ("content", "path", "role", "written")

    id: int = _from_line("id")
    shape: tuple[int, ...] = _from_line("shape")
    dtype: str = _from_line("dtype")
    stride: tuple[int, ...] = _from_line("stride")
    device: str = _from_line("device")
    status: str = _from_line("status")
    name: str | None = _from_line("name")
    shard: Shard | None = _from_line("shard")
    min: float | None = _from_summary("min")
    max: float | None = _from_summary("max")
    mean: float | None = _from_summary("mean")
    norm: float | None = _from_summary("norm")
    nan_count: int | None = _from_summary("nan_count")
    inf_count: int | None = _from_summary("inf_count")
    fingerprint: str | None = _from_summary("fingerprint")

    def __init__(self, path: str, content: Content, role: str, written: bool) -> None:
        self.path = path
        self.content = content
        self.role = role
        self.written = written

    @property
    def reason(self) -> str | None:
        return self.content.line.reason or self.content.summary.reason

    @property
    def producer(self) -> str | None:
        """The name of the record that made this value."""
        return self.content.producer_name

    @property
    def unseen_write(self) -> bool:
        """The memory changed, and no recorded call did it."""
        return self.content.replaces is not None

    def tensor(self) -> torch.Tensor | None:
        """A CPU copy, or None if it was not saved. Raises DumpError if its file is missing or damaged."""
        raw = self.content.raw()
        return None if raw is None else to_torch(raw, self.dtype, self.shape)

    def __repr__(self) -> str:
        facts = f"norm={self.norm:.6g}" if self.norm is not None else self.status
        return f"<Value {self.path} {self.dtype}{list(self.shape)} {facts}>"


def matches_any(pattern: str, *texts: str) -> bool:
    return any(text == pattern or fnmatchcase(text, pattern) for text in texts)


def _from_call(name: str) -> Any:
    return property(lambda record: getattr(record.line, name))


class Record:
    """One call of a module or operator."""

    __slots__ = (
        "__weakref__",
        "forward",
        "inputs",
        "line",
        "module",
        "name",
        "origin",
        "outputs",
        "parent",
        "rank",
        "step",
    )

    id: int = _from_call("id")
    kind: str = _from_call("kind")
    phase: str = _from_call("phase")
    op: str = _from_call("op")
    call: int | None = _from_call("call")
    root: int | None = _from_call("root")
    thread: int = _from_call("thread")
    node: str | None = _from_call("node")
    flags: tuple[str, ...] = _from_call("flags")
    collective: Collective | None = _from_call("collective")

    def __init__(self, line: CallLine[int], name: str, step: int, rank: int, origin: SourceLine | None) -> None:
        self.line = line
        self.name = name
        self.module = line.module
        self.step = step
        self.rank = rank
        self.origin = origin
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.parent: Record | None = None
        self.forward: Record | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """Arguments that are not tensors, and a module's plain attributes."""
        return {path: decode_argument(argument) for path, argument in self.line.arguments.items()}

    @property
    def returned(self) -> dict[str, Any]:
        """Results that are not tensors."""
        return {path: decode_argument(result) for path, result in self.line.returned.items()}

    @property
    def source(self) -> str | None:
        return f"{self.origin.file}:{self.origin.line}" if self.origin else None

    @property
    def code(self) -> str:
        """The text of the source line."""
        return self.origin.code if self.origin else ""

    @property
    def recomputed(self) -> bool:
        return "recomputed" in self.line.flags

    @property
    def change(self) -> str | None:
        """What a watch found, if the record is a watch's."""
        return self.line.arguments.get("change") if WATCH in self.line.flags else None

    @property
    def repeats_an_input(self) -> bool:
        """One tensor is given as several arguments, as to self-attention."""
        given = [value.content for value in self.inputs if value.role == "activation"]
        return len(set(given)) < len(given)

    def matches(self, pattern: str) -> bool:
        """Whether its name, module or operator is this text, or matches it as a glob."""
        return matches_any(pattern, self.name, self.module, self.op)

    def __repr__(self) -> str:
        return f"<Record {self.name} step={self.step} rank={self.rank}>"
