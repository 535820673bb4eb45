"""Every private name of torch's compiler that the backend relies on. tests/compiled exercises each."""

import contextlib
import functools
import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch import fx, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import aot_autograd, config

from npu_probe.patching import patch
from npu_probe.recording.call_sites import is_users_file

Compiler = Callable[[fx.GraphModule, list[Any]], Any]

MODULE_CALL: CodeType = nn.Module._call_impl.__code__
BACKWARD_NODE = "CompiledFunctionBackward"
_KEEPS_EFFECTS = ("autograd.Function", "tag_activation_checkpoint", "wrap_activation_checkpoint")
_GRAPH_BACKENDS = ("torchair", "npugraph_ex", "torch_npu.dynamo")
_WRAPPED_BACKEND = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "compiler_fn", "func")
_RESUMED_FORWARD = "torch_dynamo_resume_in_forward"
_NOT_PATH = ("L", "G", "self", "_modules", "_buffers", "_parameters", "__dict__")
_TORCH = os.path.dirname(torch.__file__)
_ENTRY_FILE = os.path.join(_TORCH, "_dynamo", "eval_frame.py")
_PLAIN_WRAPPERS = (
    _ENTRY_FILE,
    os.path.join(_TORCH, "_dynamo", "backends", "debugging.py"),
    os.path.join(_TORCH, "_functorch", ""),
)
_inductor: Any = torch._inductor.config
_patching = threading.RLock()


def backend_names() -> list[str]:
    return torch._dynamo.list_backends(exclude_tags=())


def named_backend(name: str, options: dict[str, Any] | None, mode: str | None) -> Compiler:
    """Exactly what `torch.compile(backend=name)` would call."""
    wrappers: Any = torch
    if name == "inductor":
        return wrappers._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-any-return]
    return wrappers._TorchCompileWrapper(name, mode, options, None)  # type: ignore[no-any-return]


def frame_being_compiled() -> tuple[CodeType, dict[str, Any]]:
    translator = InstructionTranslator.current_tx()
    return translator.f_code, translator.f_locals


def line_being_traced() -> tuple[str, int] | None:
    frames = reversed(torch._guards.TracingContext.extract_stack())
    return next(((each.filename, each.lineno or 0) for each in frames if is_users_file(each.filename)), None)


def subgraph_without_effects() -> str | None:
    """The operator whose body is being traced, unless effects are known to survive in it."""
    tracer = InstructionTranslator.current_tx().output.current_tracer
    while tracer.parent is not None:
        name = str(getattr(tracer.source_target, "__name__", tracer.source_target))
        if name not in _KEEPS_EFFECTS:
            return name
        tracer = tracer.parent
    return None


def backend_runs_no_python() -> bool:
    """Ascend's graph backends know only their own operators, and replay them without the host."""
    unvisited, seen = [InstructionTranslator.current_tx().output.compiler_fn], set()
    while unvisited:
        backend = unvisited.pop()
        if callable(backend) and id(backend) not in seen:
            seen.add(id(backend))
            if str(getattr(backend, "__module__", "")).startswith(_GRAPH_BACKENDS):
                return True
            unvisited += [getattr(backend, name, None) for name in _WRAPPED_BACKEND]
            unvisited.append((getattr(backend, "kwargs", {}).get("options") or {}).get("inner"))
    return False


def ends_at_graph_break(graph: fx.GraphModule) -> bool:
    return bool(getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", True))


def is_compile_entry(code: CodeType) -> bool:
    """The frame that `torch.compile` puts around each call of what it returned."""
    return code.co_filename == _ENTRY_FILE and code.co_name == "compile_wrapper"


def resumes_forward(code: CodeType) -> bool:
    return code.co_name.startswith(_RESUMED_FORWARD)


def storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


@contextlib.contextmanager
def wrapping_aten_compilers(wrap: Callable[[Compiler, bool], Compiler]) -> Iterator[None]:
    """Whichever backend calls AOTAutograd meanwhile gets `wrap(compiler, is_backward)` for each of its compilers."""
    name, thread = "aot_stage2_compile", threading.get_ident()
    with _patching, contextlib.ExitStack() as undo:
        original: Any = getattr(aot_autograd, name, None)

        def compile(state: Any, capture: Any, partition: Any, forward: Any, backward: Any, inference: Any) -> Any:
            if threading.get_ident() != thread:
                return original(state, capture, partition, forward, backward, inference)
            compilers = wrap(forward, False), wrap(backward or forward, True), wrap(inference or forward, False)
            return original(state, capture, partition, *compilers)

        # In torch 2.7 it is absent and in 2.9 it takes other arguments, so only a graph's boundary is recorded.
        if original is not None and len(inspect.signature(original).parameters) == 6:
            undo.callback(patch(aot_autograd, name, compile))
        # A cached graph would come back without taps, or with those of another plan.
        undo.enter_context(config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False))
        yield


def last_inductor_pass(graph_pass: Callable[[fx.Graph], None]) -> contextlib.AbstractContextManager[Any]:
    """Run a pass after the user's own, and keep the result out of the graph caches. Kernels stay cached."""
    earlier = _inductor.post_grad_custom_post_pass or ()

    def passes(graph: fx.Graph) -> None:
        for each in (*(earlier if isinstance(earlier, list | tuple) else [earlier]), graph_pass):
            each(graph)

    settings = {"post_grad_custom_post_pass": passes, "fx_graph_cache": False, "fx_graph_remote_cache": False}
    return _inductor.patch(settings)  # type: ignore[no-any-return]


def inductor_fuses_matmuls() -> bool:
    return bool(_inductor.max_autotune or _inductor.max_autotune_gemm)


def inductor_cannot_call_python() -> bool:
    return bool(_inductor.triton.cudagraphs or _inductor.cpp_wrapper)


def graph_run_by(function: Any) -> fx.GraphModule | None:
    """The graph that a compiler's result runs as it stands: its `forward`, bare or in torch's own wrappers."""
    if isinstance(function, MethodType) and function.__name__ in ("forward", "_lazy_forward", "run", "boxed_run"):
        function = function.__self__
    if type(function) is fx.Interpreter:
        function = function.module
    if isinstance(function, FunctionType) and function.__code__.co_filename.startswith(_PLAIN_WRAPPERS):
        filled = (cell for cell in function.__closure__ or () if cell != CellType())
        found = (graph_run_by(cell.cell_contents) for cell in filled)
        return next((graph for graph in found if graph is not None), None)
    return function if isinstance(function, fx.GraphModule) else None


def boxed(function: Any) -> Callable[[list[Any]], Any]:
    """AOTAutograd's convention: the arguments come in one list, which the callee may empty to free them early."""
    return function if getattr(function, "_boxed_call", False) else lambda arguments: function(*arguments)


def declare_boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    vars(function)["_boxed_call"] = True
    return function


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@functools.cache
def define_tap(receive: Callable[[torch.Tensor, int], None]) -> Any:
    def tap(tensor: torch.Tensor, index: int) -> None:
        receive(tensor, index)

    return define_effect("tap", tap)


def define_effect(name: str, function: Callable[..., None]) -> Any:
    """An operator with no result. Without a declared effect, the compiler would drop it."""
    from torch._library.effects import EffectType

    # So inductor keeps the strides that it would have chosen, and keeps the operator out of CUDA graphs.
    tags = (torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe)
    operator: Any = torch.library.custom_op(f"npu_probe::{name}", function, mutates_args=(), tags=tags)
    operator.register_fake(lambda *_: None)
    operator.register_effect(EffectType.ORDERED)
    return getattr(torch.ops.npu_probe, name).default


def argument_path(placeholder: fx.Node) -> str:
    """Where Dynamo found a graph's argument: `L['cache'].keys[0]` becomes `cache.keys.0`."""
    source = getattr(placeholder, "_dynamo_source", None) or getattr(placeholder.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", placeholder.name)
    words = re.findall(r"\w+", name() if callable(name) else name)
    return ".".join(word for word in words if word not in _NOT_PATH) or placeholder.name
