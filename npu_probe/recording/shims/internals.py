"""Every private torch name that recording relies on. tests/recording/test_torch_internals.py pins them."""

import contextlib
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from npu_probe.short_path import accelerated, share

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode"]

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C
_KEY = _C.DispatchKey
_eval_frame = _C._dynamo.eval_frame
_TAG = "npu_probe.backward_pass"
_exclude = _C._SetExcludeDispatchKeyGuard

ENGINE_ENTRY = (torch.autograd, "_engine_run_backward")  # `backward` and `grad` both go through it
# `clip_grad_norm_` looks the first up at each call, so it is seen however it was imported.
CLIPPING_ENTRIES = (
    *((nn.utils.clip_grad, "_clip_grads_with_norm_"), (nn.utils, "clip_grads_with_norm_")),
    *((nn.utils.clip_grad, "clip_grad_value_"), (nn.utils, "clip_grad_value_")),
)
FSDP_REDUCTION = ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "foreach_reduce")
INDUCTOR_MODULES = "torch._inductor."
CUDA_WARM_UP = ("torch._inductor.cudagraph_trees", "CUDAWarmupNode")
LEAF_NODE: type = _C._functions.AccumulateGrad

next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
current_node: Callable[[], Any] = _C._current_autograd_node
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_transform_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
unwrap_transform: Callable[[torch.Tensor], torch.Tensor] = _C._functorch.get_unwrapped
no_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
no_dispatch: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableTorchDispatch  # plain tensors only
is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor


dispatch_keys: Callable[[torch.Tensor], Any] = _C._dispatch_keys  # `raw_repr()` of it is an integer


node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


def dtypes_in_graph(roots: Iterable[Any]) -> Iterator[torch.dtype]:
    """Those of the gradients that backward will pass along."""
    waiting = [node for root in roots if (node := getattr(root, "grad_fn", None)) is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        yield from (each.dtype for each in getattr(node, "_input_metadata", ()))
        fresh = {after for after, _ in node.next_functions if after is not None} - seen
        seen |= fresh
        waiting += fresh


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


@accelerated
def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@accelerated
def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(version, tensors))


def autocast_flags() -> tuple[str, ...]:
    if not (_C._is_any_autocast_enabled() or torch.is_autocast_enabled("cpu")):
        return ()
    kinds = (kind for kind in ("cpu", "cuda", _C._get_privateuse1_backend_name()) if torch.is_autocast_enabled(kind))
    return tuple(f"autocast:{str(torch.get_autocast_dtype(kind)).removeprefix('torch.')}" for kind in kinds)


_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def open_updates(optimizer: object, thread: int | None = None) -> int:
    """How many calls of the optimizer's `step` a thread is inside; by default this thread."""
    top = sys._getframe() if thread is None else sys._current_frames().get(thread)
    frames = (frame for frame, _ in traceback.walk_stack(top) if frame.f_code is _HOOKED_STEP) if top else ()
    return sum(frame.f_locals.get("self") is optimizer for frame in frames)


def is_inner_update(optimizer: object) -> bool:
    """For a step hook. If a subclass's `step` calls its parent's, torch runs the hooks around both."""
    return open_updates(optimizer) > 1


def backward_tag() -> Any:
    """What `set_backward_tag` has set on this thread or, in autograd's threads, on the one that called `backward`."""
    return _C._get_obj_in_tls(_TAG) if _C._is_key_in_tls(_TAG) else None


def set_backward_tag(tag: object) -> None:
    """None removes it. Where torch cannot, nothing is set: C++ would free it as the thread ends, without the GIL."""
    if hasattr(_C, "_remove_obj_from_tls"):
        if tag is not None:
            _C._stash_obj_in_tls(_TAG, tag)
        elif _C._is_key_in_tls(_TAG):
            _C._remove_obj_from_tls(_TAG)


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """`get_scale` waits for the device."""
    scale: torch.Tensor | None = scaler._scale
    return scale


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parameters and buffers by name, some of them None. `named_parameters` is many times slower."""
    parameters, buffers = module._parameters, module._buffers
    if isinstance(parameters, dict):
        return parameters, buffers
    return dict(parameters.items()), dict(buffers.items())  # TorchScript's tables have only some of a dict's methods


def schema_of(op: OpOverload) -> Any:
    return op._schema


def written_arguments(op: OpOverload) -> set[str]:
    """Knows more than the schema: batch norm writes its running statistics without declaring it."""
    info = _C._SchemaInfo(op._schema)
    return {argument.name for argument in op._schema.arguments if info.is_mutable(argument.name)}


def is_composite(op: OpOverload) -> bool:
    name = op.name()
    return bool(_C._dispatch_has_kernel(name) and op.has_kernel_for_dispatch_key(_KEY.CompositeImplicitAutograd))


def kernel_of(op: Any) -> Callable[..., Any]:
    """Calls the operator without the Python frame of `OpOverload.__call__`."""
    kernel: Callable[..., Any] = op._op if type(op) is OpOverload else op
    return kernel


def call_faithfully(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], track_versions: bool) -> Any:
    """Call an operator from a dispatch mode as it would have run without one.

    A mode's handler starts with these keys excluded. Kernels that conjugate or negate lazily would then
    give wrong answers, and `_foreach_` operators would not bump version counters.
    """
    with _exclude(_KEY.Conjugate, False), _exclude(_KEY.Negative, False), _exclude(_KEY.ZeroTensor, False):
        if not track_versions:
            return op(*args, **kwargs)
        with _exclude(_KEY.ADInplaceOrView, False):
            return op(*args, **kwargs)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For our own operators: no mode, autograd, autocast or transform sees or alters them."""
    with (
        _disable_current_modes(),
        _C._DisableFuncTorch(),
        _C._DisableAutocast(),
        _C.DisableTorchFunction(),
        torch.no_grad(),
        _exclude(_KEY.Conjugate, False),
        _exclude(_KEY.Negative, False),
    ):
        yield


def set_mode(mode: TorchDispatchMode, present: bool) -> bool:
    """Put a mode at the bottom of this thread's stack, or take it out, whatever the user has entered since.

    `mode.__enter__` would also set process-wide flags, which threads that overlap leave stuck.
    Returns whether the stack has changed.
    """
    stack = [_C._get_dispatch_stack_at(index) for index in range(_C._len_torch_dispatch_stack())]
    if present == any(entry is mode for entry in stack):
        return False
    others = [entry for entry in stack if entry is not mode and not hasattr(entry, "_mode_key")]
    for _ in range(len(others) + (not present)):
        _C._pop_torch_dispatch_stack(None)
    for entry in [mode] * present + others:
        _C._push_on_torch_dispatch_stack(entry)
    return True


def lift_mode(mode: TorchDispatchMode, over: Callable[[object], bool]) -> None:
    """If `mode` is on this thread's stack, move it just above the topmost mode for which `over` holds."""
    stack = [_C._get_dispatch_stack_at(index) for index in range(_C._len_torch_dispatch_stack())]
    others = [entry for entry in stack if entry is not mode and not hasattr(entry, "_mode_key")]
    below = [index for index, entry in enumerate(others) if over(entry)]
    if below and set_mode(mode, False):
        for _ in others[below[-1] + 1 :]:
            _C._pop_torch_dispatch_stack(None)
        for entry in [mode, *others[below[-1] + 1 :]]:
            _C._push_on_torch_dispatch_stack(entry)


def hide_from_dynamo(*, callees_too: bool) -> Callable[[F], F]:
    """Dynamo will not compile the function's frame. Unlike `torch.compiler.disable`, it adds no cost per call."""

    def mark(function: F) -> F:
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


def run_while_tracing(function: F) -> F:
    """Dynamo calls it and keeps the result. `torch.compiler.assume_constant_result` would import Dynamo now."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@hide_from_dynamo(callees_too=False)
def _swapped_callback() -> object:
    callback = _eval_frame.set_eval_frame(None)
    if callback is not None:
        _eval_frame.set_eval_frame(callback)
    return callback


# In torch 2.7 and 2.9, the getter returns a reference that it does not own. Up to Python 3.11, that frees None after
# some 100,000 calls, which aborts the process.
dynamo_callback: Callable[[], object] = (
    _eval_frame.get_eval_frame_callback if torch.__version__ >= "2.13" else _swapped_callback
)


@hide_from_dynamo(callees_too=False)  # with its callees hidden, it would find Dynamo switched off
def is_traced_or_compiled() -> bool:
    """Inside a region that Dynamo watches, or under `torch.jit.trace`, where sizes are tensors."""
    return dynamo_callback() is not None or _C._is_tracing()


def declare_plain_module_call(call: object) -> None:
    """Dynamo skips over the `nn.Module.__call__` that it knows. It would trace any other, and recompile without it."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        if hasattr(sys.modules.get(name), "unpatched_nn_module_call"):
            vars(sys.modules[name])["unpatched_nn_module_call"] = call


def loaded_class(module_name: str, class_name: str) -> type | tuple[()]:
    """A class to test with `isinstance`, without the cost of importing a module that the run does not use."""
    found: type | tuple[()] = getattr(sys.modules.get(module_name), class_name, ())
    return found


def is_compiled_wrapper(module: nn.Module) -> bool:
    return isinstance(module, loaded_class("torch._dynamo.eval_frame", "OptimizedModule"))


def is_compiler_graph(module: nn.Module) -> bool:
    """Dynamo's graphs and AOTAutograd's are modules too, but not the user's."""
    return isinstance(module, torch.fx.GraphModule) and (
        hasattr(module, "compile_subgraph_reason") or "dynamo_compile_id" in module.meta
    )


def runs_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or ("_orig_mod" in module._modules and is_compiled_wrapper(module))


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What a DDP, FSDP, compile or checkpoint wrapper wraps."""
    children = module._modules
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return children["module"]
    for name in ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"):
        if name in children:
            return children[name]
    return None


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def state_dict_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """Those that run before `state_dict`."""
    return module._state_dict_pre_hooks


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nest: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, nest)


def leaves(nest: Any) -> list[Any]:
    return _pytree.tree_leaves(nest)


# The short path calls these descriptors directly, as looking them up would take longer than the call.
_TENSOR, _STORAGE = vars(_C.TensorBase), vars(_C.StorageBase)
share(Tensor=torch.Tensor, Parameter=nn.Parameter, get_version=_TENSOR["_version"])
share(**{f"get_{name}": _TENSOR[name] for name in ("is_cpu", "dtype", "shape")})
share(**{name: _TENSOR[name] for name in ("is_neg", "is_inference", "untyped_storage", "storage_offset", "stride")})
share(data_ptr=_STORAGE["data_ptr"], nbytes=_STORAGE["nbytes"], is_grad_enabled=torch.is_grad_enabled)
share(current_node=current_node, next_node_number=next_node_number, node_number=node_number)
share(LEAF_NODE=LEAF_NODE, call_faithfully=call_faithfully)
