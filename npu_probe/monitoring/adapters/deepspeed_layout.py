"""Where each of DeepSpeed's optimizer wrappers keeps a parameter's master, state and gradient."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from npu_probe.monitoring.adapters.base import Part, Piece
from npu_probe.storage.format import Shard


class Span(NamedTuple):
    """A run of a parameter's elements in a flat buffer."""

    parameter: Any
    start: int  # in the buffer
    length: int
    first: int = 0  # in the parameter

    @property
    def shape(self) -> tuple[int, ...]:
        """ZeRO-3 leaves the parameter itself empty."""
        return tuple(getattr(self.parameter, "ds_shape", self.parameter.shape))

    @property
    def shard(self) -> Shard | None:
        return None if self.length == math.prod(self.shape) else Shard("flat", self.shape, (self.first,))

    def cut(self, buffer: torch.Tensor, origin: int = 0) -> torch.Tensor:
        elements = buffer.detach().reshape(-1).narrow(0, self.start - origin, self.length)
        return elements if self.shard else elements.view(self.shape)


class Master(NamedTuple):
    """One tensor that the inner optimizer updates."""

    tensor: torch.Tensor
    spans: list[Span]
    # The reduced gradient before it is unscaled and clipped, in chunks that lie end to end like `tensor`. If None,
    # it is in each parameter's `.grad`.
    chunks: Callable[[], Sequence[torch.Tensor] | None] | None = None

    def reduced(self) -> list[torch.Tensor | None]:
        if self.chunks is None:
            return [span.parameter.grad if span.shard is None else None for span in self.spans]
        if not (chunks := self.chunks()):
            return [None] * len(self.spans)
        starts = list(itertools.accumulate((chunk.numel() for chunk in chunks), initial=0))
        holders = (bisect.bisect_right(starts, span.start) - 1 for span in self.spans)
        return [span.cut(chunks[i], starts[i]) for span, i in zip(self.spans, holders, strict=True)]

    def received(self) -> list[torch.Tensor | None]:
        grad = self.tensor.grad
        return [grad if grad is None or grad.is_sparse else span.cut(grad) for span in self.spans]

    def parts(self) -> Iterator[Part]:
        for span, grad in zip(self.spans, self.reduced(), strict=True):
            if grad is not None:
                yield Part(span.parameter, grad, span.shard)

    def pieces(
        self, grads: Iterable[torch.Tensor | None], state: Mapping[str, Any], group: Mapping[str, Any]
    ) -> Iterator[Piece]:
        moments = {key: state[key] for key in ("exp_avg", "exp_avg_sq") if key in state}
        count = {"step": state["step"]} if "step" in state else {}
        for span, grad in zip(self.spans, grads, strict=True):
            own = {key: span.cut(moment) for key, moment in moments.items()} | count
            yield Piece(span.parameter, span.cut(self.tensor), grad, own, group, span.shard)


def _window(parameters: Sequence[Any], begin: int, size: int, offsets: Iterable[int] | None = None) -> list[Span]:
    """What `size` elements from `begin` hold of parameters that lie end to end, or at `offsets`."""
    offsets = offsets or itertools.accumulate((parameter.numel() for parameter in parameters), initial=0)
    spans = []
    for parameter, offset in zip(parameters, offsets, strict=False):
        low, high = max(offset, begin), min(offset + parameter.numel(), begin + size)
        if low < high:
            spans.append(Span(parameter, low - begin, high - low, low - offset))
    return spans


def _own_slice(parameter: Any, start: int, group: Any) -> list[Span]:
    """ZeRO-3 pads each parameter and gives every rank an equal slice, which may be all padding."""
    size = parameter.partition_numel()
    first = size * dist.get_rank(getattr(parameter, "ds_process_group", group))
    length = min(size, parameter.ds_numel - first)
    return [Span(parameter, start, length, first)] if length > 0 else []


def _zero_1_and_2(optimizer: Any) -> Iterator[Master]:
    for i, flat in enumerate(optimizer.single_partition_of_fp32_groups):

        def chunks(i: int = i, flat: Any = flat) -> Any:
            return [flat.grad] if optimizer.cpu_offload else optimizer.averaged_gradients.get(i)

        begin = flat.numel() * dist.get_rank(optimizer.real_dp_process_group[i])
        # Releases that have no list of offsets put no padding between parameters.
        offsets = optimizer.round_robin_bit16_offsets[i] if hasattr(optimizer, "round_robin_bit16_offsets") else None
        yield Master(flat, _window(optimizer.round_robin_bit16_groups[i], begin, flat.numel(), offsets), chunks)


def _zero_3(optimizer: Any) -> Iterator[Master]:
    for i, flat in enumerate(optimizer.fp32_partitioned_groups_flat):

        def chunks(i: int = i, flat: Any = flat) -> Any:
            if optimizer.swap_optimizer:  # on NVMe until the sub-group's turn comes
                return None
            return [flat.grad] if optimizer.offload_optimizer else optimizer.averaged_gradients.get(i)

        spans, start = [], 0
        for parameter in optimizer.fp16_groups[i]:
            spans += _own_slice(parameter, start, optimizer.dp_process_group)
            start += parameter.partition_numel()
        yield Master(flat, spans, chunks)


def _bf16(optimizer: Any) -> Iterator[Master]:
    for i, flat in enumerate(optimizer.fp32_groups_flat_partition):

        def chunks(i: int = i) -> Any:
            return [optimizer.fp32_groups_gradient_flat_partition[i]]

        begin = flat.numel() * dist.get_rank(optimizer.real_dp_process_group[i])
        yield Master(flat, _window(optimizer.bf16_groups[i], begin, flat.numel()), chunks)


def _fused(optimizer: Any) -> Iterator[Master]:
    for flat, parameters in zip(optimizer.fp32_groups_flat, optimizer.fp16_groups, strict=True):
        yield Master(flat, _window(parameters, 0, flat.numel()))


def _unfused(optimizer: Any) -> Iterator[Master]:
    for copies, parameters in zip(optimizer.fp32_groups, optimizer.fp16_groups, strict=True):
        for copy, parameter in zip(copies, parameters, strict=True):
            yield Master(copy, _window([parameter], 0, copy.numel()))


def without_masters(parameters: Iterable[Any]) -> Iterator[Master]:
    for parameter in parameters:
        if parameter.requires_grad and hasattr(parameter, "ds_tensor"):
            yield Master(parameter.ds_tensor, _own_slice(parameter, 0, None))
        elif parameter.requires_grad:
            yield Master(parameter, _window([parameter], 0, parameter.numel()))


class Layout(NamedTuple):
    masters: Callable[[Any], Iterable[Master]]
    discards: str = "zero_grad"  # the method that throws a refused step's gradients away
    # ZeRO's step first waits for offloaded gradients and fills in missing ones. This method runs after that, and
    # before they are clipped.
    ready: str | None = None


# By exact class: the subclasses for ZenFlow, SuperOffload and Reflow update at other times and from other buffers.
LAYOUTS = {
    "DeepSpeedZeroOptimizer": Layout(_zero_1_and_2, ready="_update_scale"),
    "DeepSpeedZeroOptimizer_Stage3": Layout(_zero_3, ready="_update_scale"),
    "BF16_Optimizer": Layout(_bf16, discards="clear_hp_grads"),
    "FP16_Optimizer": Layout(_fused),
    "FP16_UnfusedOptimizer": Layout(_unfused),
}
