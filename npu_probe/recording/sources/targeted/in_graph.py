"""`save` inside compiled code. It becomes an operator of the graph, which looks for a probe each time that it runs.

The operator is there with or without a probe. So opening one neither compiles again nor changes a bit.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from npu_probe.errors import warn
from npu_probe.recording.shims import internals
from npu_probe.recording.sources.targeted.targets import check_name, record_value
from npu_probe.recording.values.arguments import DEEPEST, Tensors, keep_all, to_json


def save_in_graph(name: str, value: object, backward: bool) -> None:
    """Dynamo traces this."""
    check_name(name, "save(name, value)")
    if (line := _prepare(name)) is not None:
        paths: list[str] = []
        members: list[Any] = []
        _flatten(value, "value", paths, members, 0)
        _save(name, paths, members, backward, line)


def _flatten(item: Any, path: str, paths: list[str], members: list[Any], depth: int) -> None:
    """As `arguments.split` does, in the Python that Dynamo can follow."""
    if isinstance(item, (list, tuple)) and depth < DEEPEST and not all(map(_is_scalar, item)):
        inner: list[tuple[Any, Any]] = list(enumerate(item))
    elif isinstance(item, Mapping) and depth < DEEPEST:
        inner = list(item.items())
    elif hasattr(type(item), "__dataclass_fields__") and depth < DEEPEST:
        inner = [(each.name, getattr(item, each.name, None)) for each in dataclasses.fields(item)]
    else:
        paths.append(path)
        if isinstance(item, np.ndarray):
            members.append(torch.as_tensor(item))
        elif _is_scalar(item) or isinstance(item, (torch.Tensor, torch.dtype, torch.device)):
            members.append(item)
        elif isinstance(item, (list, tuple)) and depth < DEEPEST:
            members.append(list(item))
        else:
            members.append(f"<{type(item).__name__}>")
        return
    for key, member in inner:
        _flatten(member, f"{path}.{key}", paths, members, depth + 1)


def _is_scalar(item: object) -> bool:
    return item is None or isinstance(item, (bool, int, float, str))


@internals.run_while_tracing
def _prepare(name: str) -> str | None:
    """The user's line, or None if the graph cannot hold the operator."""
    from npu_probe.recording.shims import compiler

    if torch.compiler.is_exporting():
        return None
    if (around := compiler.subgraph_without_effects()) is not None:
        warn(f"save({name!r}, ...) records nothing inside {around}, which cannot hold it. Save its result outside.")
        return None
    if compiler.backend_runs_no_python():
        warn(f"save({name!r}, ...) records nothing, because this backend's graphs cannot call Python. Use 'aot_eager'.")
        return None
    try:
        _operator()
    except (ImportError, AttributeError):
        warn(f"save({name!r}, ...) records nothing inside compiled code with torch {torch.__version__}. Use 2.13.")
        return None
    torch.compiler.allow_in_graph(_save)
    return json.dumps(compiler.line_being_traced())


def _save(name: str, paths: Sequence[str], members: Sequence[Any], backward: bool, line: str) -> None:
    """Dynamo does not look into this, but AOTAutograd does, and so also traces the hooks."""
    numbers: list[torch.Tensor] = []

    def constant(member: Any) -> Any:
        if isinstance(member, torch.SymInt | torch.SymFloat):
            dtype = torch.int64 if isinstance(member, torch.SymInt) else torch.float64
            numbers.append(torch.scalar_tensor(member, dtype=dtype, device="cpu"))  # type: ignore[arg-type]
            return {"number": len(numbers) - 1}
        return list(map(constant, member)) if isinstance(member, list | tuple) else to_json(member)

    pairs = list(zip(paths, members, strict=True))
    tensors = [(path, each) for path, each in pairs if isinstance(each, torch.Tensor)]
    plain: dict[str, Any] = {}
    keep_all(plain, ((path, constant(each)) for path, each in pairs if not isinstance(each, torch.Tensor)))
    _call(name, tensors, plain, numbers, "forward", line)
    for path, tensor in tensors if backward and torch.is_grad_enabled() else ():
        if tensor.requires_grad and not internals.transforms_active():
            _hook(tensor, f"{name}{path.removeprefix('value')}:grad", line)


def _hook(tensor: torch.Tensor, name: str, line: str) -> None:
    def hook(grad: torch.Tensor | None) -> None:
        if tensor_is_leaf:  # a parameter outlives the step
            handle.remove()
        if grad is not None:
            _call(name, [("value", grad)], {}, [], "backward", line)

    tensor_is_leaf = tensor.is_leaf
    handle = tensor.register_hook(hook)


def _call(
    name: str, tensors: Tensors, plain: dict[str, Any], numbers: list[torch.Tensor], phase: str, line: str
) -> None:
    site = json.dumps([name, [path for path, _ in tensors], plain, phase, json.loads(line)])
    # Without a tensor, the dispatcher would not hand the call to the tracer.
    given = [*(tensor.detach() for _, tensor in tensors), *numbers] or [torch.zeros((), device="cpu")]
    _operator()(given, site)


@functools.cache
def _operator() -> Any:
    from npu_probe.recording.shims import compiler

    operator = compiler.define_effect("save", _run)
    torch.library.register_vmap(operator, lambda _, __, given, site: (operator(given, site), None))
    return operator


def _run(given: list[torch.Tensor], site: str) -> None:
    from npu_probe.recording.sources.compiled.execution import current_recorder

    if (recorder := current_recorder()) is None or not recorder.live:
        return
    name, paths, plain, phase, line = json.loads(site)

    def filled(member: Any) -> Any:
        if isinstance(member, dict) and "number" in member:
            with internals.unobserved():
                return to_json(given[len(paths) + member["number"]].item())
        return list(map(filled, member)) if isinstance(member, list) else member

    frame = recorder.thread().frame
    while frame is not None and frame.mutes:  # the one that the backend puts around a graph
        frame = frame.outer
    with recorder.guarded(f"saving {name!r}"):
        tensors, members = list(zip(paths, given, strict=False)), {path: filled(each) for path, each in plain.items()}
        record_value(
            recorder, name, tensors, members, phase, frame, line and recorder.call_sites.at(*line), is_fresh=True
        )


def unseen_block(name: str) -> contextlib.AbstractContextManager[None]:
    _warn_of_block(name)
    return contextlib.nullcontext()


@internals.run_while_tracing
def _warn_of_block(name: str) -> bool:
    warn(f"{name!r} gets no record, because stages and kernels are not seen inside compiled code. Use `save` there.")
    return True
