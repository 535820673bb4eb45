"""The private names of torch.distributed that recording relies on. tests/distributed pins them."""

import sys
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from npu_probe.recording.shims import internals

_C: Any = torch._C
_DDP_MODULE = "torch.nn.parallel.distributed"
without_modes: Any = _disable_current_modes


def dtensor_class() -> Any:
    return internals.loaded_class("torch.distributed.tensor._api", "DTensor")


def async_tensor_class() -> Any:
    return internals.loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def local_tensor(dtensor: Any) -> torch.Tensor:
    """Unlike `to_local`, it adds no autograd node."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def box_of(shape: tuple[int, ...], mesh: Any, placements: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and offsets of this rank's part."""
    utilities = sys.modules["torch.distributed.tensor._utils"]
    local_shape, offsets = utilities.compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(map(int, local_shape)), tuple(map(int, offsets))


def is_planning_shards() -> bool:
    """DTensor tries each new operator on fake tensors first, which is no part of the run."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None and bool(dtensor_class())


def is_arranging_buckets(caller: FrameType | None) -> bool:
    """DDP orders its buckets as the gradients came in. That order differs between healthy runs."""
    return (
        caller is not None and caller.f_code.co_name == "_pre_forward" and caller.f_globals["__name__"] == _DDP_MODULE
    )


def any_unwaited() -> bool:
    """Whether some functional collective has not been waited for."""
    return bool(_C._distributed_c10d._get_work_registry_size())


def work_class() -> Any:
    return _C._distributed_c10d.Work


def work_in(result: Any) -> Any:
    """The Work that a c10d operator or a backend's method returned, or None."""
    if isinstance(result, work_class()):
        return result
    boxed = result[-1] if isinstance(result, tuple) else result
    return work_class().unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None


def process_group(argument: Any) -> Any:
    """From an operator's argument: a name, a boxed group or the group itself."""
    if isinstance(argument, str):
        return _C._distributed_c10d._resolve_process_group(argument)
    return _C._distributed_c10d.ProcessGroup.unbox(argument) if isinstance(argument, torch.ScriptObject) else argument


def group_of_backend(backend: Any) -> Any:
    """The process group that runs its collectives on this backend."""
    for group in list(torch.distributed.distributed_c10d._world.pg_map):
        for each in (group._get_backend(device) for device in group._device_types):
            if backend is getattr(each, "wrapped_pg", each):  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it
                return group
    raise LookupError("its backend is of no process group")


def reduction_name(boxed: Any) -> str | None:
    """None in torch 2.7 and 2.9, where Python cannot look into the box."""
    if not hasattr(boxed, "op"):
        return None
    return str(_C._distributed_c10d.ReduceOp.RedOpType(boxed.op()).name).lower()


def backend_count(group: Any) -> int | None:
    """How many operations the backend has started on the group, if it counts them."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


class WorkCatcher(internals.TorchDispatchMode):
    """A functional collective keeps its Work to itself. This sees the c10d operator inside it."""

    work: Any = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = internals.call_faithfully(func, args, kwargs or {}, False)
        if func.namespace == "c10d":
            self.work = work_in(result)
        return result

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = _C.DispatchKey.CompositeExplicitAutograd
        if op.has_kernel_for_dispatch_key(_C.DispatchKey.CPU) or not op.has_kernel_for_dispatch_key(key):
            return op(*args, **kwargs)
        _C._push_on_torch_dispatch_stack(self)
        try:
            return op._op_dk(key, *args, **kwargs)
        finally:
            _C._pop_torch_dispatch_stack(None)
