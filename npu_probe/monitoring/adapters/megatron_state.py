"""Traces what a Megatron optimizer updates back to the model's parameters."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from npu_probe.monitoring.adapters.base import Piece
from npu_probe.recording.values.readable import is_ordinary

# Attributes that list the model's parameters, each with one that lists what the optimizer updates in their place.
_STAND_INS = (
    ("float16_groups", "fp32_from_float16_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
    ("model_float16_groups", "shard_float16_groups"),
    ("model_fp32_groups", "shard_fp32_groups"),
)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
# Transformer Engine and MindSpeed keep narrower types multiplied by a scale of their own.
_UNSCALED = (torch.bfloat16, torch.float32, torch.float64)


def members(optimizer: Any) -> list[Any]:
    """The optimizers in a chain, without the stubs that stand for frozen parts."""
    if (chained := getattr(optimizer, "chained_optimizers", None)) is not None:
        return [member for each in chained for member in members(each)]
    return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]


def _groups(member: Any) -> Any:
    return getattr(getattr(member, "optimizer", None), "param_groups", None)


def _is_scattered(member: Any) -> bool:
    return hasattr(member, "model_float16_groups")


def _stood_in_for(member: Any) -> dict[torch.Tensor, Any]:
    return {
        master: parameter
        for names in _STAND_INS
        for groups in zip(*(getattr(member, name, ()) for name in names), strict=False)
        for parameter, master in zip(*groups, strict=False)
    }


def is_known(member: Any) -> bool:
    """Whether each tensor that it updates is a parameter, or can be traced to one."""
    groups, parameters = _groups(member), _stood_in_for(member)
    if groups is None or (_is_scattered(member) and not hasattr(member, "_get_model_param_range_map")):
        return False
    return all(isinstance(each, nn.Parameter) or each in parameters for group in groups for each in group["params"])


def trained(optimizer: Any) -> dict[torch.Tensor, int]:
    """The parameters, numbered in the order in which it was given them."""
    found = []
    for member in members(optimizer):
        # A distributed optimizer may update nothing of a chunk on this rank.
        found += [parameter for chunk in getattr(member, "model_chunks", ()) for parameter in chunk.parameters()]
        parameters = _stood_in_for(member)
        found += [parameters.get(master, master) for group in _groups(member) or () for master in group["params"]]
    return {parameter: number for number, parameter in enumerate(dict.fromkeys(found))}


def own_chunks(models: Sequence[nn.Module], optimizer: Any) -> Sequence[nn.Module]:
    """For a script that is not edited, `models` are all that could be trained in the process, in any order."""
    numbers = trained(optimizer)
    firsts = [min((numbers[p] for p in model.parameters() if p in numbers), default=None) for model in models]
    own = sorted((first, index) for index, first in enumerate(firsts) if first is not None)
    frozen = [model for model in models if not any(p.requires_grad for p in model.parameters())]
    return list(dict.fromkeys([*(models[index] for _, index in own), *frozen])) if own else models


def pieces(member: Any, warn: Callable[[str], None]) -> Iterator[tuple[Piece, int]]:
    """Each with the index in the flattened parameter at which it starts."""
    inner, parameters = member.optimizer, _stood_in_for(member)
    for group in inner.param_groups:
        for master in group["params"]:
            parameter = parameters.get(master, master)
            start = member._get_model_param_range_map(parameter)["param"].start if _is_scattered(member) else 0
            grad = gradient(master, ("decoupled_grad", "grad", "quant_grad"), warn)
            state = dict(inner.state.get(master, {}))
            # The precision-aware optimizer is given the model's own memory, and keeps the master in its state.
            if getattr(state.get("master_param"), "dtype", None) is torch.float32:
                master = state["master_param"]
            for key in _MOMENTS:
                moment = state.pop(key, None)
                if isinstance(moment, torch.Tensor) and moment.dtype in _UNSCALED and not _is_swapped_out(moment):
                    state[key] = moment
                elif moment is not None:
                    warn("Optimizer state that is quantized, kept in fp16 or swapped out is not recorded.")
            if _is_swapped_out(master):
                warn("The fp32 masters are swapped out, so `param` is read from the model.")
                master = parameter.detach().reshape(-1)[start : start + master.numel()].view(master.shape)
            yield Piece(parameter, master, grad, state, group), start


def gradient(owner: torch.Tensor, names: Sequence[str], warn: Callable[[str], None]) -> torch.Tensor | None:
    """The first of these attributes that is set. MindSpeed's quantized gradients keep a scale in `meta`."""
    grad = next((each for name in names if (each := getattr(owner, name, None)) is not None), None)
    if getattr(grad, "meta", None) is None:
        return grad
    warn("Gradients that are quantized are not recorded, and raise no alert.")
    return None


def _is_swapped_out(tensor: torch.Tensor) -> bool:
    """Whether MindSpeed keeps it on the host. Reading it could end the process.

    Its swap optimizer frees the memory and keeps the shape. Its virtual optimizer marks tensors that look like the
    device's, and that only a few operators accept.
    """
    is_freed = is_ordinary(tensor) and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0
    return is_freed or getattr(tensor, "swap_tensor", False)
