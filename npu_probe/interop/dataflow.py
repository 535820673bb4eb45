"""Turns the calls of a foreign step into records: measures their values, and links them by content."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import cast

import numpy as np

from npu_probe.errors import DumpError
from npu_probe.interop.calls import Call, Remarks, Stored
from npu_probe.storage import format as fmt
from npu_probe.storage.format import CallLine, Port, ValueLine
from npu_probe.storage.records import Record
from npu_probe.storage.step import build_records
from npu_probe.storage.tensors import Bytes, TensorStore, to_torch
from npu_probe.summary.measure import summarize
from npu_probe.summary.model import Summary, has_only_statistics

# Runs in different dtypes have different numbers of these, so a name such as `_to_copy_7` means nothing.
_MOVES_DATA = re.compile(
    r"aten\.(_to_copy|clone|detach|alias|view|_unsafe_view|reshape|expand|t|transpose|permute|squeeze|unsqueeze)\."
)
_ALLOCATES = re.compile(r"(aten\.|Torch\.|Tensor\.)?(new_)?empty(_like|_strided|_permuted)?(\.|$)")
_DRAWS = re.compile(r"dropout(?!_backward)|bernoulli|multinomial|\b(rand|uniform|normal\b)", re.IGNORECASE)
_CONTRACTS = re.compile(r"(\b|add|b)mm\b|matmul|conv(?!ert)|linear", re.IGNORECASE)


def build_step(calls: Iterable[Call], step: int, rank: int, remarks: Remarks) -> list[Record]:
    ids = {call: id for id, call in enumerate(calls)}
    values = _Values(remarks)
    lines: list[CallLine[int]] = []
    repeats: Counter[tuple[str, str]] = Counter()
    sources: dict[tuple[str, int, str], int] = {}
    for call, id in ids.items():
        for outer in _outermost_first(call):  # a parent's inputs were there before its children's results
            values.take(outer)
        line = CallLine[int](id, call.kind, call.phase, call.module, call.op, arguments=call.arguments, name=call.name)
        line.inputs, line.outputs = values.take(call), values.make(call, id)
        line.flags, line.keywords = call.flags + ("random",) * bool(_DRAWS.search(call.op)), call.keywords
        line.forward = None if call.forward is None else ids[call.forward]
        line.source = None if call.source is None else sources.setdefault(call.source, len(sources))
        for _, made, _, _ in line.outputs if _ALLOCATES.match(call.op) else ():
            values.lines[made].status, values.lines[made].summary = fmt.UNINITIALISED, None
        line.parent = None if call.parent is None else ids[call.parent]
        source = values.lines[line.inputs[0][1]].producer if line.inputs else None
        if source is not None and _MOVES_DATA.match(call.op):
            line.module, line.call = lines[source].module, lines[source].call
        elif call.is_node:
            line.call = repeats[call.module, call.phase]
            repeats[call.module, call.phase] += 1
        lines.append(line)
    for call, line in zip(ids, lines, strict=True):
        if not call.is_node and line.parent is not None:
            line.call = lines[line.parent].call
    if dtype := _computing_dtype(lines, values):
        for line in lines:
            line.flags += (f"autocast:{dtype}",)
    spelt_out = (fmt.SourceLine(id, *source) for source, id in sources.items())
    return build_records([*spelt_out, *values.lines, *lines], step, rank, cast(TensorStore, values))


def _outermost_first(call: Call) -> list[Call]:
    return [] if call.parent is None else [*_outermost_first(call.parent), call.parent]


class _Values:
    """One tensor is in memory at a time. `read` fetches it again when it is wanted."""

    def __init__(self, remarks: Remarks) -> None:
        self.lines: list[ValueLine] = []
        self.precisions: dict[int, str] = {}  # of the floating-point values that show theirs
        self._remarks = remarks
        self._stored: list[Stored] = []
        self._ids: dict[Stored, int] = {}
        self._latest: dict[tuple[str, tuple[int, ...], str], int] = {}

    def read(self, number: int, key: str) -> Bytes:
        read = self._stored[number].read
        assert read is not None
        return read()

    def take(self, call: Call) -> list[Port[int]]:
        return [
            (path, self._id(stored, None), "parameter" if stored.parameter else call.input_role, False)
            for path, stored in call.inputs.items()
        ]

    def make(self, call: Call, id: int) -> list[Port[int]]:
        reuse = call.kind == "module"  # its results are those of the calls inside it
        role = "gradient" if call.phase == "backward" else "activation"
        return [
            (path, self._id(stored, id, reuse), role, path in call.inputs and call.kind != "value")
            for path, stored in call.outputs.items()
        ]

    def _id(self, stored: Stored, producer: int | None, reuse: bool = True) -> int:
        if stored not in self._ids:
            line, precision = self._measure(stored, len(self.lines), producer)
            if (summary := line.summary) is not None and (summary.fingerprint or has_only_statistics(summary)):
                key = line.dtype, line.shape, f"{summary.fingerprint or summary} {stored.parameter}"
                if reuse and key in self._latest:
                    return self._ids.setdefault(stored, self._latest[key])
                self._latest[key] = line.id
            self._ids[stored] = line.id
            self._stored.append(stored)
            self.lines.append(line)
            if precision is not None:
                self.precisions[line.id] = precision
        return self._ids[stored]

    def _measure(self, stored: Stored, id: int, producer: int | None) -> tuple[ValueLine, str | None]:
        line = ValueLine(id, stored.shape, stored.dtype, "", producer=producer, reason=stored.reason)
        line.name = stored.parameter
        if stored.read is None:
            line.summary, line.status = stored.summary, fmt.MEASURED if stored.summary else fmt.SKIPPED
            return line, stored.dtype if stored.summary and "float" in stored.dtype else None
        try:
            data = stored.read()
        except DumpError as error:
            self._remarks.damaged(str(error))
            line.status, line.reason = fmt.SKIPPED, str(error)
            return line, None
        summary = summarize(to_torch(data, stored.dtype, stored.shape))
        assert isinstance(summary, Summary)
        line.summary, line.tensor = summary, (id, "")
        return line, _precision(stored, data)


def _precision(stored: Stored, data: Bytes) -> str | None:
    if not (stored.maybe_bfloat16 and stored.dtype == "float32"):
        return stored.dtype if "float" in stored.dtype else None
    used_bits = int(np.bitwise_or.reduce(data.view(np.uint32)))
    # Zeros, masks and small integers fit bfloat16 too, but leave its last three bits alone.
    return "float32" if used_bits & 0xFFFF else "bfloat16" if used_bits & 0x70000 else None


def _computing_dtype(lines: list[CallLine[int]], values: _Values) -> str | None:
    """No format records autocast. A 16-bit dtype prevails if most results have it, or most matrix products do."""
    computing = [line for line in lines if not _MOVES_DATA.match(line.op)]
    for group in (computing, [line for line in computing if _CONTRACTS.search(line.op)]):
        found = [values.precisions[port[1]] for line in group for port in line.outputs if port[1] in values.precisions]
        for dtype in ("bfloat16", "float16"):
            if 2 * found.count(dtype) > len(found):
                return dtype
    return None
