"""The patches that recording and monitoring put on torch. Each function installs one, and returns its undo.

If others have patched over us by then, their wrapper stays and still calls ours, so a callback must be harmless once
its owner has closed. `mode_keys` and `compiler` hold the remaining patches, beside the private names that they need.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from npu_probe.ascend import graph_runtime
from npu_probe.ascend.imports import when_imported
from npu_probe.patching import patch
from npu_probe.recording.shims import distributed, internals

Undo = Callable[[], None]
Observer = Callable[[Any, nn.Module, tuple[Any, ...], dict[str, Any]], Any]  # its first argument makes the call


def observe_module_calls(observe: Observer) -> Undo:
    """Pass every eager module call through `observe`."""
    original = nn.Module.__call__

    @internals.hide_from_dynamo(callees_too=False)
    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or internals.is_traced_or_compiled():
            return original(module, *args, **kwargs)
        return observe(original, module, args, kwargs)

    return replace_module_call(__call__)


def observe_method(owner: type, name: str, observe: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]) -> Undo:
    """Pass each eager call of a method through `observe`, which gets the method, the instance and the arguments."""
    original, is_open = getattr(owner, name), [True]

    @functools.wraps(original)
    @internals.hide_from_dynamo(callees_too=False)
    def method(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or internals.is_traced_or_compiled() or not (is_open and args):
            return original(*args, **kwargs)
        return observe(original, args[0], args[1:], kwargs)

    with contextlib.suppress(TypeError, ValueError):  # a method written in C++ has none
        vars(method)["__signature__"] = inspect.signature(original)  # `getfullargspec` does not follow `wraps`
    undo = contextlib.ExitStack()
    undo.callback(patch(owner, name, method))
    undo.callback(is_open.clear)
    return undo.close


def replace_module_call(replacement: Callable[..., Any]) -> Undo:
    """Make `replacement` the `__call__` of all modules. It has to step aside by itself while Dynamo traces."""
    unpatch = patch(nn.Module, "__call__", replacement)
    internals.declare_plain_module_call(replacement)

    def undo() -> None:
        unpatch()
        internals.declare_plain_module_call(nn.Module.__call__)

    return undo


def observe_backward_passes(observe: Callable[[Callable[[], Any], bool, bool], Any]) -> Undo:
    """Each call of `backward` or `grad` becomes `observe(run, create_graph, accumulate_grad)`."""
    owner, attribute = internals.ENGINE_ENTRY
    original = getattr(owner, attribute)

    @internals.hide_from_dynamo(callees_too=False)
    @functools.wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, *args, **kwargs)
        return observe(run, len(args) > 3 and bool(args[3]), bool(kwargs.get("accumulate_grad")))

    return patch(owner, attribute, run_backward)


def observe_new_optimizers(callback: Callable[[], None]) -> Undo:
    """Call back whenever an optimizer has been made."""
    original = Optimizer.__init__

    @functools.wraps(original)
    def __init__(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        callback()

    return patch(Optimizer, "__init__", __init__)


def observe_waits(owner: type, method: str, afterwards: Callable[[Any], None]) -> Undo:
    """Call `afterwards` with each Work or AsyncCollectiveTensor, once the user's own wait for it has returned."""
    original, is_open = getattr(owner, method), [True]
    # Gloo finishes a reduce-scatter inside `wait`, with operators that are not the user's.
    hidden = distributed.without_modes if owner is distributed.work_class() else contextlib.nullcontext

    @internals.hide_from_dynamo(callees_too=True)
    @functools.wraps(original)
    def wait(waited: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_open:
            return original(waited, *args, **kwargs)
        with hidden():
            result = original(waited, *args, **kwargs)
        with internals.no_torch_function():
            afterwards(waited)
        return result

    unpatch = patch(owner, method, wait)

    def undo() -> None:
        is_open.clear()
        unpatch()

    return undo


def observe_graph_method(owner: object, name: str, around: Callable[[Any, Callable[[], Any]], Any]) -> Undo:
    """For a method of device graphs or compiled graphs. `around` gets the first argument, and the call to make."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @internals.hide_from_dynamo(callees_too=True)
    def wrapper(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(first, functools.partial(original, first, *args, **kwargs))

    return patch(owner, name, wrapper)


def before_graph_captures(action: Callable[[], None]) -> Undo:
    """For CUDAGraph, and for NPUGraph once it is imported."""
    undo = contextlib.ExitStack()

    def begin(_: object, call: Callable[[], Any]) -> Any:
        action()
        return call()

    def follow(graph_class: type | None) -> None:
        if graph_class is not None:
            undo.callback(observe_graph_method(graph_class, "capture_begin", begin))

    follow(torch.cuda.CUDAGraph)
    undo.callback(graph_runtime.when_graphs_load(lambda graphs: follow(getattr(graphs, "NPUGraph", None))))
    return undo.close


def observe_inductor_runs(around: Callable[[], contextlib.AbstractContextManager[object]]) -> Undo:
    """Inductor's code launches its kernels by a way of its own, between operators that a mode sees."""
    undo, module = contextlib.ExitStack(), "torch._inductor.output_code"

    def run(_: object, call: Callable[[], Any]) -> Any:
        with around():
            return call()

    def install() -> None:
        undo.callback(observe_graph_method(sys.modules[module].CompiledFxGraph, "__call__", run))

    undo.callback(when_imported(module, install))
    return undo.close


def observe_triton_launches(afterwards: Callable[[], None]) -> Undo:
    """For kernels other than ours. No dispatch mode sees them. It waits for Triton, which most runs never import."""
    undo = contextlib.ExitStack()

    def install() -> None:
        owner: Any = sys.modules["triton.runtime.jit"].JITFunction
        original = owner.run

        @functools.wraps(original)
        @internals.hide_from_dynamo(callees_too=True)
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(kernel, *args, **kwargs)
            if not kernel.fn.__module__.startswith("npu_probe."):
                afterwards()
            return result

        undo.callback(patch(owner, "run", run))

    undo.callback(when_imported("triton.runtime.jit", install))
    return undo.close


def observe_compiled_graphs(replace: Callable[[Any, Any], Any]) -> Undo:
    """Whatever a backend makes of one of Dynamo's graphs becomes `replace(graph, compiled)`, except in an export.

    It waits for Dynamo, which most runs never import. The private names are not in `compiler`, because that may be the
    module that is importing Dynamo.
    """
    undo = contextlib.ExitStack()

    def install() -> None:
        owner: Any = getattr(sys.modules.get("torch._dynamo.output_graph"), "OutputGraph", None)
        original: Any = getattr(owner, "call_user_compiler", None)

        def call_user_compiler(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            compiled = original(output, graph, *args, **kwargs)
            return compiled if output.export else replace(graph, compiled)

        if original is not None:
            undo.callback(patch(owner, "call_user_compiler", call_user_compiler))

    undo.callback(when_imported("torch._dynamo", install))
    return undo.close


def observe_compiled_calls(callback: Callable[[], None]) -> Undo:
    """Call back just before Dynamo is switched on, as it is for each call of what `torch.compile` returned."""
    undo = contextlib.ExitStack()

    def install() -> None:
        owner, name = sys.modules["torch._dynamo.eval_frame"], "_maybe_set_eval_frame"
        original: Any = getattr(owner, name, None)
        notify = internals.hide_from_dynamo(callees_too=True)(callback)

        @internals.hide_from_dynamo(callees_too=False)
        def set_eval_frame(handler: object) -> object:
            if handler is not None:
                notify()
            return original(handler)

        if original is not None:
            undo.callback(patch(owner, name, set_eval_frame))

    undo.callback(when_imported("torch._dynamo", install))
    return undo.close


def admit_higher_order_operators(mode: type) -> Undo:
    """torch 2.7 wants a rule for each such operator and mode, and raises without."""
    if hasattr(internals.TorchDispatchMode, "supports_higher_order_operators"):
        return lambda: None
    original: Any = internals.HigherOrderOperator.dispatch

    def dispatch(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        op.python_key_table.setdefault(mode, lambda own, *a, **k: own.__torch_dispatch__(op, (), a, k))
        return original(op, *args, **kwargs)

    return patch(internals.HigherOrderOperator, "dispatch", dispatch)


def wrap(owner: Any, name: str, around: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Until `undo`, a call of `owner.name(...)` becomes `around(original, ...)`. Other instances are left alone."""
    original, is_open = getattr(owner, name), [True]

    @functools.wraps(getattr(original, "__func__", original))
    @internals.hide_from_dynamo(callees_too=False)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        args = args[1:] if is_method else args
        if is_open and not torch.compiler.is_compiling():
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)

    # Learning-rate schedulers expect a bound method.
    is_method = isinstance(original, types.MethodType) and original.__self__ is owner
    undo.callback(patch(owner, name, types.MethodType(wrapper, owner) if is_method else wrapper))
    undo.callback(is_open.clear)
