"""A summary in one launch: the host's side of the kernel in `triton_kernel.py`. Imports Triton only on use."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from npu_probe.errors import warn
from npu_probe.summary import failures, fused_format, fused_trial, layout
from npu_probe.summary.constants import Constants
from npu_probe.summary.definition import BUCKETS, PAGE
from npu_probe.summary.fused_format import (
    PART,
    ROW_PIECE,
    ROW_RECORD,
    SHARD_ROWS,
    SHRINK,
    SHRINK_MASKS,
    Scalars,
    Totals,
    Variant,
)
from npu_probe.summary.layout import Box
from npu_probe.summary.model import Summary
from npu_probe.summary.partials import Partials, dtype_name
from npu_probe.summary.rows import sketched_shape

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # the kernel reads every dtype as these

_DIMENSIONS = 4  # after merging
_RUN = 16  # elements, which make whole 16-byte loads at any width
_MOST_TILES = 16  # in a span: float32 sums lose accuracy with each addition, and an int32 has a bit for each tile
_MOST_INDEX = 2**31 - 2**17  # of what the kernel counts in 32 bits, with room for a tile or a grid
_SHORTEST_LINE = 8  # of a large shard: the kernel spends as much on a line as on 64 elements


class Tuning(NamedTuple):
    """How a kind of device wants its work cut."""

    step: int  # elements in a tile of floats that is loaded in whole vectors
    load_bytes: int  # that a thread loads at once
    spans: int  # spans grow only while there are at least so many
    programs: int  # the most in a grid


# Four programs of four warps for each of an H100's 132 multiprocessors.
GPU = Tuning(step=4096, load_bytes=16, spans=512, programs=65535)
# A 910B has at most 48 vector cores, each with room for 96 KB of live tensors.
ASCEND = Tuning(step=PART, load_bytes=0, spans=96, programs=65535)
TUNINGS = {"cuda": GPU, "npu": ASCEND}
COMPILER_OPTIONS = {
    "cuda": {"enable_fp_fusion": True},  # the default, but Triton 3.9 warns unless it is told
    "npu": {"multibuffer": False},  # doubles the room for tensors, in case CANN's compiler makes one of each constant
}
_OLDEST_FOR_CUDA = (3, 4)  # 3.3 gathers by shuffles, which takes a minute to compile and spills 1.6 KB for each thread


@functools.cache
def is_installed() -> bool:
    """Whether Triton, or triton-ascend under the same name, can be found."""
    try:
        return importlib.util.find_spec("triton") is not None
    except ValueError:  # another library has put a placeholder of that name among the modules
        return False


@dataclasses.dataclass(frozen=True)
class Launch:
    """One launch of the kernel, for any tensor of one dtype and geometry."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    variant: Variant
    scalars: Scalars
    programs: int
    record: np.dtype[np.void]  # of a span
    spans: int
    shard_parts: int
    nbytes: int  # of the results, a multiple of 64

    def run(self, tensor: torch.Tensor, out: torch.Tensor, constants: Constants) -> None:
        """Enqueues the kernel on the current stream of the tensor's device. `out` is `nbytes` of aligned uint8."""
        planned = self.dtype, self.shape, self.strides, (self.nbytes,)
        given = tensor.dtype, tensor.shape, tensor.stride(), out.shape
        if given != planned:
            raise ValueError(
                f"the dtype, shape, strides and size of the results are {given}, but the plan is for {planned}"
            )
        layout.require_memory(tensor)
        tables = constants.keys, constants.packed_pattern, constants.column_signs
        pointers = tensor.view(_BITS[self.variant.WIDTH]), out.view(torch.int64), out.view(torch.float32), *tables
        with _current(tensor.device):
            enqueue(self.programs, *pointers, *self.scalars, *self.variant)

    def finish(self, data: NDArray[np.uint8]) -> Summary:
        """The summary, given the bytes that `run` left in `out`."""
        spans = data[: self.spans * self.record.itemsize].view(self.record)
        count, step, width = self.scalars.elements, self.variant.STEP, self.variant.WIDTH
        sums = spans["sums"].sum(0, np.float64)
        sketch, totals = sums[:BUCKETS], Totals(*sums[BUCKETS:].tolist())
        if self.variant.SHARD:
            parts = data.view(np.float32)[self.scalars.shard_at :][: self.shard_parts * BUCKETS]
            sketch = parts.reshape(-1, BUCKETS).sum(0, np.float64)
        if self.dtype.is_floating_point:
            squares = totals.plain + float(fused_format.squares(totals.enlarged, totals.unscaled, totals.shrunk))
        else:
            squares = (totals.plain + totals.shrunk) / SHRINK**2
        counts = list(itertools.accumulate((totals.nans, totals.infs, totals.masks)))
        moments = (1.0, totals.total, squares), (1 / SHRINK_MASKS, totals.mask_total, totals.mask_squares)
        partials = Partials(
            low=[spans["low"]],
            high=[spans["high"]],
            counts=[np.array(counts)[:, None]],
            moments=[np.array(moments)[:, None]],
            hashes=[fused_format.block_sums(spans["hashes"], step * width, count * width)],
            left_out=[fused_format.block_sums(spans["left_out"], PART, count)] if counts[-1] else [],
        )
        summary = partials.finish(self.dtype, count)
        summary.sketch = sketch.astype("<f4").tobytes()
        return summary

    def row_sketches(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The sketch of each row, in `rows.sketched_shape`."""
        if not self.variant.ROWS:
            raise ValueError("this launch was planned without rows")
        floats, sketches = data.view(np.float32)[self.scalars.rows_at :], []
        for count, pieces in _row_records(self.scalars.elements, self.scalars.width, self.scalars.swapped_width):
            records, floats = np.split(floats, [count * pieces * ROW_RECORD])
            sketches.append(fused_format.finish_rows(records.reshape(count, pieces, ROW_RECORD)))
        return np.concatenate(sketches).reshape(sketched_shape(self.shape))


def enqueue(programs: int, *arguments: Any) -> None:
    """The one place that launches the kernel."""
    _kernel()[(programs,)](*arguments, **COMPILER_OPTIONS.get(arguments[0].device.type, {}))


def plan(tensor: torch.Tensor, box: Box | None, rows: bool = False) -> Launch | None:
    """The launch for a non-empty, real, strided tensor. None if the kernel does not take it.

    It only works on the host. The first tensor that needs a variant of the kernel compiles it, which takes seconds; a
    variant that does not compile is reported once, and never planned.
    """
    tuning = TUNINGS.get(tensor.device.type)
    if tuning is None or not is_installed():
        return None
    launch = _lay_out_for(tensor, box, rows, tuning)
    return None if launch is None or _report(tensor.device, launch.variant, tensor.data_ptr() % 16 == 0) else launch


def trial(device: torch.device, constants: Constants) -> str | None:
    """Runs the kernel on a few awkward tensors. Returns what is wrong with it, or None if all is as on the host.

    Every variant is built before anything is enqueued. It waits for the device once, so it is not for a graph capture.
    """
    if device.type not in TUNINGS:
        return f"the Triton kernel is not written for {device.type} devices"
    if not is_installed():
        return "Triton is not installed"
    cases, launches = fused_trial.cases(), []
    for case in cases:
        launch = _lay_out_for(case.tensor, case.box, case.rows, TUNINGS[device.type])
        assert launch is not None
        if error := _build(device, launch.variant, True):
            return error
        launches.append(launch)
    ends = list(itertools.accumulate(launch.nbytes for launch in launches))
    parts = [slice(end - launch.nbytes, end) for launch, end in zip(launches, ends, strict=True)]
    out = torch.empty(ends[-1], dtype=torch.uint8, device=device)
    tensors = [case.on(device) for case in cases]  # alive until the wait: an NPU's launch queue holds only addresses
    for launch, tensor, part in zip(launches, tensors, parts, strict=True):
        launch.run(tensor, out[part], constants)
    data = out.cpu().numpy()
    for case, launch, part in zip(cases, launches, parts, strict=True):
        try:
            with np.errstate(all="ignore"):
                fault = case.fault(launch.finish(data[part]), launch.row_sketches(data[part]) if case.rows else None)
        except (ValueError, ArithmeticError):
            fault = "results that are no summary"
        if fault:
            return f"for {case.name} on {device}, the Triton kernel gives {fault}"
    return None


def _lay_out_for(tensor: torch.Tensor, box: Box | None, rows: bool, tuning: Tuning) -> Launch | None:
    place = None if box is None else (tuple(box.strides), box.start)
    return lay_out(tensor.dtype, tuple(tensor.shape), tensor.stride(), place, rows, tuning)


@dataclasses.dataclass
class _Pointer:
    """All that Triton asks of a tensor to compile for it."""

    dtype: torch.dtype
    address: int = 0

    def data_ptr(self) -> int:
        return self.address


def stand_ins(variant: Variant, is_aligned: bool = True) -> tuple[Any, ...]:
    """Arguments for which Triton compiles the same code as for any launch of this variant."""
    others = torch.int64, torch.float32, torch.int32, torch.int16, torch.float32
    pointers = _Pointer(_BITS[variant.WIDTH], 0 if is_aligned else variant.WIDTH), *map(_Pointer, others)
    return *pointers, *(2 for _ in Scalars._fields), *variant


@functools.cache
def _build(device: torch.device, variant: Variant, is_aligned: bool) -> str | None:
    """Compiles and loads a variant. It enqueues nothing, but may empty torch_npu's queue to name the stream."""
    try:
        if device.type == "cuda" and _version() < _OLDEST_FOR_CUDA:
            return "the kernel needs Triton {}.{} or later on CUDA".format(*_OLDEST_FOR_CUDA)
        with _current(device):
            options = COMPILER_OPTIONS.get(device.type, {})
            compiled = _kernel().run(*stand_ins(variant, is_aligned), grid=(1,), warmup=True, **options)
            if compiled is not None:  # as it is in Triton's interpreter
                compiled[(1, 1, 1)]  # loads it, and builds its launcher
    except Exception as error:  # Triton's stages, and the compilers that they call, raise errors of any type
        failures.pass_on(error)
        cause = (str(error).strip().splitlines() or [""])[-1]
        return f"Triton cannot build the kernel for {variant.KIND} on {device} ({type(error).__name__}: {cause})"
    return None


@functools.cache
def _report(device: torch.device, variant: Variant, is_aligned: bool) -> bool:
    """Whether a variant fails to build, with a warning the first time."""
    error = _build(device, variant, is_aligned)
    if error is not None:
        warn(f"{error}. Such tensors are summarised by torch's operators, which is slower.")
    return error is not None


@functools.cache
def _kernel() -> Any:
    from npu_probe.summary.triton_kernel import summarize

    return summarize


def _version() -> tuple[int, ...]:
    from npu_probe.summary.triton_kernel import VERSION

    return VERSION


def _current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a device the thread's current one, because Triton launches there wherever the tensors are."""
    runtime = getattr(torch, device.type)
    if device.index is None or runtime.current_device() == device.index:
        return contextlib.nullcontext()
    guard: contextlib.AbstractContextManager[object] = runtime.device(device.index)
    return guard


class _Dimension(NamedTuple):
    size: int
    stride: int
    outer: int  # the stride in the larger tensor


def _merged(dimensions: Sequence[_Dimension]) -> list[_Dimension]:
    """The fewest dimensions that walk the same elements, in memory and in the larger tensor. The innermost is first."""
    merged: list[_Dimension] = []
    for each in dimensions:
        if each.size == 1:
            continue
        if merged and (each.stride, each.outer) == (
            merged[-1].size * merged[-1].stride,
            merged[-1].size * merged[-1].outer,
        ):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * each.size)
        else:
            merged.append(each)
    return merged


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dense = layout.row_major_strides(shape)
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))


def _row_records(count: int, *widths: int) -> list[tuple[int, int]]:
    """For each way to cut a tensor into rows: how many there are, and the pieces in each."""
    return [(count // width, -(-width // ROW_PIECE)) for width in widths if width]


@functools.lru_cache(4096)
def lay_out(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    place: tuple[tuple[int, ...], int] | None,
    rows: bool,
    tuning: Tuning,
) -> Launch | None:
    """The launch for a geometry, whether or not Triton can build it. `place` is a hashable `Box`."""
    count = math.prod(shape)
    if not count or dtype not in (_FLOATS if rows else _FLOATS + _INTEGERS) or (rows and len(shape) < 2):
        return None
    outers, origin = place or (layout.row_major_strides(shape), 0)
    is_shard = bool(origin % PAGE) or not _is_row_major(shape, outers)  # else each span lies in one of its pages
    has_heads = rows and len(shape) == 4
    dimensions = [_Dimension(*each) for each in zip(shape, strides, outers, strict=True)][::-1]
    if not has_heads:
        dimensions = _merged(dimensions)
    if is_shard and dimensions and dimensions[0].outer != 1:
        dimensions.insert(0, _Dimension(1, 0, 1))
    if len(dimensions) > _DIMENSIONS:
        return None
    dimensions += [_Dimension(1, 0, 0)] * (_DIMENSIONS - len(dimensions))
    sizes, steps, outers = zip(*dimensions, strict=True)
    widths = (shape[2] * shape[3], shape[1] * shape[3]) if has_heads else (shape[-1] if rows else 0, 0)

    if _is_row_major(shape, strides) and not has_heads:
        run = 0
        if not is_shard:
            sizes = (1,) * _DIMENSIONS  # unused, and may not fit in 32 bits
    else:
        run = _RUN if steps[0] == 1 and math.gcd(sizes[0], *steps[1:], *widths) % _RUN == 0 else 1
    step = tuning.step if dtype in _FLOATS and run != 1 else PART
    vector = 1 if run == 1 else max(1, min(tuning.load_bytes // dtype.itemsize, 8))
    tiles = 1
    while tiles < min(PAGE // step, _MOST_TILES) and (tiles * step < 4096 or count >= 2 * tiles * step * tuning.spans):
        tiles *= 2
    spans = -(-count // (tiles * step))
    record = fused_format.span_record(tiles, step, dtype.itemsize, "<f4" if dtype in _FLOATS else "<i8")

    row_records = sum(number * pieces for number, pieces in _row_records(count, *widths))
    grain = math.gcd(BUCKETS, *outers[1:])  # the lanes at which lines begin are so far apart
    touched = -(-(BUCKETS - grain + origin % grain + sizes[0]) // BUCKETS) if is_shard else 0
    shard_parts = -(-count // sizes[0] * touched // SHARD_ROWS)
    if max(*sizes[:-1], spans, row_records, shard_parts) > _MOST_INDEX:
        return None
    if is_shard and sizes[0] < _SHORTEST_LINE and count > PAGE:
        return None
    rows_at = spans * record.itemsize // 4
    shard_at = rows_at + row_records * ROW_RECORD
    nbytes = 4 * (shard_at + shard_parts * BUCKETS)
    kind = "uint8" if dtype is torch.bool else dtype_name(dtype)
    return Launch(
        dtype,
        shape,
        strides,
        Variant(kind, dtype.itemsize, run, step, vector, rows, is_shard),
        Scalars._make((count, tiles, *sizes[:-1], *steps, rows_at, *widths, shard_at, touched, origin, *outers[1:])),
        min(max(spans, row_records, shard_parts), tuning.programs),
        record,
        spans,
        shard_parts,
        nbytes + -nbytes % 64,
    )
