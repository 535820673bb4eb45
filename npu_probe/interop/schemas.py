"""What torch knows about the operators that a foreign dump names."""

import functools
from typing import Any, NamedTuple

import torch
from torch.fx.operator_schemas import get_signature_for_torch_op


class Parameter(NamedTuple):
    name: str
    takes_tensors: bool


@functools.cache
def parameters(target: str) -> tuple[Parameter, ...]:
    """Of an operator such as `aten.add.Tensor`. Empty if this process does not have it."""
    try:
        op: Any = functools.reduce(getattr, target.split("."), torch.ops)
        signatures = get_signature_for_torch_op(op)
    except (AttributeError, RuntimeError, NameError, TypeError, ValueError):
        return ()
    found = signatures[0].parameters.values() if signatures else ()
    return tuple(Parameter(each.name, "Tensor" in str(each.annotation)) for each in found)
