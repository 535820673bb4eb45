"""Where a rank's modules and parameters stand in the undivided Megatron model."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from npu_probe.monitoring.adapters.base import Piece
from npu_probe.recording.naming import innermost, join
from npu_probe.recording.shims.distributed import dtensor_class
from npu_probe.storage.format import Shard

_WRAPPERS = ("_BaseDataParallel", "DistributedDataParallel", "Float16Module")
_GROUPS = {
    "tp": "get_tensor_model_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "ep": "get_expert_model_parallel_group",
    "expt_tp": "get_expert_tensor_parallel_group",
}
# A weight that was not initialised does not say how it is cut. The attributes of its layer do.
_CUT_BY_LAYER = {"num_embeddings_per_partition": 0, "output_size_per_partition": 0, "input_size_per_partition": 1}


def descends_from(kind: type, *names: str) -> bool:
    """By name, so that nothing is imported, and a fork may move or replace the classes."""
    return any(base.__name__ in names for base in kind.__mro__)


def _bare(module: nn.Module) -> nn.Module:
    module = innermost(module)
    inner = getattr(module, "module", None) if descends_from(type(module), *_WRAPPERS) else None
    return _bare(inner) if isinstance(inner, nn.Module) else module


def _position(kind: str, group: Any) -> tuple[int, int]:
    """This rank's index in a group and the group's size. Without `group`, in the process-wide one of this kind."""
    if group is None:
        try:
            group = getattr(sys.modules["megatron.core.parallel_state"], _GROUPS[kind])()
        except (AssertionError, AttributeError, KeyError):  # there is none
            return 0, 1
    group = group[0] if isinstance(group, list) else group
    return (group.rank(), group.size()) if hasattr(group, "rank") else (0, 1)


def named_modules(chunks: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Layers and experts are numbered as in the undivided model. Any other chunk is named `chunk<stage>`."""
    taken: set[str] = set()
    for index, chunk in enumerate(chunks):
        stage, stages = _position("pp", getattr(chunk, "pp_group", None))
        is_divided = stages > 1 or len(chunks) > 1
        found = list(_walk(_bare(chunk), "", is_divided, _position("ep", getattr(chunk, "ep_group", None))))
        owners = {path for path, module in found if list(module.parameters(recurse=False))}
        # Only Megatron's own models are known to hold nothing on every stage but their numbered layers.
        is_known = any(descends_from(type(module), "LanguageModule") for _, module in found)
        if is_divided and (not is_known or owners & taken):
            prefix = f"chunk{index * stages + stage}"
            found = [(f"{prefix}.{path}" if path else prefix, module) for path, module in found]
        taken |= owners
        yield from found


def _walk(module: nn.Module, path: str, is_divided: bool, experts: tuple[int, int]) -> Iterator[tuple[str, nn.Module]]:
    rank, size = experts
    if size > 1 and any(not getattr(p, "allreduce", True) for p in module.parameters(recurse=False)):
        yield join(path, f"ep{rank}"), module  # its weights hold this rank's experts, which have no numbers
    else:
        yield path, module
    is_list = isinstance(module, nn.ModuleList)
    for name, child in module.named_children():
        child, below = _bare(child), experts
        if is_list and path.endswith("local_experts"):
            name, below = str(rank * len(list(module.children())) + int(name)), (0, 1)
        elif is_list and is_divided and isinstance(number := getattr(child, "layer_number", None), int):
            name = str(number - 1)
        yield from _walk(child, join(path, name), is_divided, below)


class Slice(NamedTuple):
    """A parameter as one of `parts` tensor-parallel slices."""

    shape: tuple[int, ...]
    dim: int = 0
    position: int = 0
    parts: int = 1
    blocks: int = 1  # a gated layer's weight is two matrices, each of them cut

    @classmethod
    def of(cls, parameter: nn.Parameter, owner: nn.Module, path: str) -> "Slice":
        shape, is_expert = tuple(parameter.shape), "experts" in path.split(".")
        dim = None
        if getattr(parameter, "tensor_model_parallel", False):
            dim = max(getattr(parameter, "partition_dim", 0), 0)
        elif parameter is getattr(owner, "weight", None):
            dim = next((dim for name, dim in _CUT_BY_LAYER.items() if hasattr(owner, name)), None)
        # Transformer Engine marks even a duplicated weight as cut. Its experts are cut before it sees them.
        if dim is None or dim >= len(shape) or (getattr(owner, "tp_size", None) == 1 and not is_expert):
            return cls(shape)
        index, count = _position("expt_tp" if is_expert else "tp", getattr(owner, "tp_group", None))
        # Older releases leave out the stride of a gated layer, and so does a weight that was not initialised.
        is_gated = path.endswith("linear_fc1") and getattr(getattr(owner, "config", None), "gated_linear_unit", False)
        blocks = 2 if is_gated else getattr(parameter, "partition_stride", 1)
        return cls(shape, dim, index, count, blocks if shape[dim] % blocks == 0 else 1) if count > 1 else cls(shape)

    def place(self, start: int, size: int) -> tuple[tuple[int, ...], Shard | None]:
        """The shape in which to record `size` elements from `start` on, and where they belong."""
        shape, dim, total = self.shape, self.dim, math.prod(self.shape)
        if self.blocks > 1:
            shape, dim = (*shape[:dim], self.blocks, shape[dim] // self.blocks, *shape[dim + 1 :]), dim + 1
        whole = tuple(length * self.parts if axis == dim else length for axis, length in enumerate(shape))
        if size != total:
            # Only slices of the first dimension follow each other in the whole tensor.
            whole = whole if dim == 0 else (self.parts, *self.shape)
            return (size,), Shard("flat", whole, (self.position * total + start,))
        offsets = tuple(length * self.position if axis == dim else 0 for axis, length in enumerate(shape))
        return shape, Shard("box", whole, offsets) if self.parts > 1 else None


class Slices(dict[nn.Parameter, Slice]):
    def __init__(self, modules: Sequence[tuple[str, nn.Module]]) -> None:
        for path, module in modules:
            for parameter in module.parameters(recurse=False):
                self.setdefault(parameter, Slice.of(parameter, module, path))

    def placed(self, piece: Piece, start: int = 0) -> Piece:
        """With its shard, given where it starts in this rank's flattened parameter."""
        if isinstance(piece.master, dtensor_class()):  # it knows its place, and reshaping it could communicate
            return piece
        cut = self.get(piece.parameter) or Slice(tuple(piece.parameter.shape))
        shape, shard = cut.place(start, piece.master.numel())
        if shape == piece.master.shape:
            return piece._replace(shard=shard)

        def shaped(each: Any) -> Any:
            is_alike = isinstance(each, torch.Tensor) and each.shape == piece.master.shape
            return each.reshape(shape) if is_alike else each

        state = {key: shaped(each) for key, each in piece.state.items()}
        return Piece(piece.parameter, shaped(piece.master), shaped(piece.grad), state, piece.group, shard)
