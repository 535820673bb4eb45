"""Records the backward pass of module calls.

`register_full_backward_hook` adds autograd nodes, which reorders gradient sums and breaks in-place operators.
So we only listen on the nodes that the call made: before those of its outputs, and after those that feed its
inputs and parameters.
"""

import functools
import weakref
from collections.abc import Callable, Container
from typing import Any

import msgspec
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from npu_probe.recording.context import Call, Frame
from npu_probe.recording.passes import BackwardPass
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals, patches
from npu_probe.recording.values.arguments import Tensors
from npu_probe.recording.values.memory import Known
from npu_probe.recording.values.readable import is_ordinary
from npu_probe.recording.values.rows import add_rows_of
from npu_probe.storage.format import CallLine

Grads = tuple[torch.Tensor | None, ...]


class GradientEdges(msgspec.Struct):
    """Where the gradients of a call's inputs will go, noted before the call can change them in place."""

    first_node: int
    inner: dict[tuple[Any, int], str]  # by node and output number
    leaves: dict[int, str]  # by the tensor's id
    paths: list[str]  # of the inputs, in their order
    module: "weakref.ref[nn.Module]"


class BackwardCall:
    """Collects the gradients of one module call. Its hooks keep it alive; it must hold no node, or both leak."""

    __slots__ = (
        "__weakref__", "choice", "frame", "handles", "id", "module", "op", "output_paths", "parameter_paths", "parent",
        "parts", "received", "returned", "step", "sums", "waiting",
    )  # fmt: skip

    def __init__(self, frame: Frame, op: str, choice: Choice, module: "weakref.ref[nn.Module]") -> None:
        self.frame = frame
        self.op = op
        self.choice = choice
        self.module = module
        self.handles: list[RemovableHandle] = []
        self.output_paths: list[str] = []
        self.parts: dict[str, int] = {}  # how many nodes feed each input, in the order of the inputs
        self.parameter_paths: Container[str] = ()
        self.id = -1
        self.step = 0
        self.parent: int | None = None
        self.waiting: dict[str, int] = {}
        self.sums: dict[str, torch.Tensor] = {}
        self.received: dict[str, Known] = {}
        self.returned: dict[str, Known] = {}

    def choice_for(self, path: str) -> Choice:
        return self.choice.for_parameters() if path in self.parameter_paths else self.choice


class Gradients:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._followed: set[weakref.ref[BackwardCall]] = set()  # a WeakSet cannot be copied while other threads add
        self._open: dict[BackwardCall, BackwardPass | None] = {}
        self._adds_rows = recorder.config.task == "tokens"
        recorder.before_step_ends(self._end_step)

    def install(self) -> Callable[[], None]:
        unpatch = patches.observe_backward_passes(self._observe_pass)

        def undo() -> None:
            unpatch()
            for call in [each() for each in self._followed.copy()]:
                for handle in call.handles if call is not None else ():
                    handle.remove()

        return undo

    @internals.hide_from_dynamo(callees_too=False)
    def _observe_pass(self, run: Callable[[], Any], create_graph: bool, accumulates: bool) -> Any:
        if self._recorder.closed:  # and not merely idle: another thread may begin a selected step during the pass
            return run()
        outer_tag, raised = internals.backward_tag(), None
        running = self._begin_pass(create_graph)
        try:
            return run()
        except BaseException as error:
            raised = type(error).__name__
            raise
        finally:
            internals.set_backward_tag(outer_tag)
            self._end_pass(running, accumulates, raised)

    def note_inputs(self, module: nn.Module, inputs: Tensors) -> GradientEdges | None:
        """Call it only while gradients are on."""
        if internals.transforms_active():
            return None
        inner: dict[tuple[Any, int], str] = {}
        leaves: dict[int, str] = {}
        for path, tensor in (*inputs, *internals.own_tensors(module)[0].items()):
            if tensor is not None and tensor.requires_grad:
                if (node := tensor.grad_fn) is None:
                    leaves.setdefault(id(tensor), path)
                else:
                    inner.setdefault((node, tensor.output_nr), path)
        return GradientEdges(
            internals.next_node_number(), inner, leaves, [path for path, _ in inputs], weakref.ref(module)
        )

    def follow(self, frame: Frame, op: str, choice: Choice, edges: GradientEdges, outputs: Tensors) -> None:
        call = BackwardCall(frame, op, choice, edges.module)
        starts = []
        for path, tensor in outputs:
            node = tensor.grad_fn
            if _made_since(node, edges.first_node):
                call.output_paths.append(path)
                starts.append(node)
                self._listen_before(call, path, tensor, None)
                base = internals.view_base(tensor)
                if base is not None and _made_since(base.grad_fn, edges.first_node) and base.is_contiguous():
                    # If the caller changes this view in place, the view's own node never runs.
                    window = (tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset())
                    self._listen_before(call, path, base, window if base.dtype is tensor.dtype else None)
        if starts:
            self._listen_after(call, edges, starts)
            self._followed.add(weakref.ref(call, self._followed.discard))

    def _listen_before(self, call: BackwardCall, path: str, tensor: torch.Tensor, window: Any) -> None:
        node: Any = tensor.grad_fn
        hook = functools.partial(self._on_hook, self._receive, call, (path, tensor.output_nr, window))
        call.handles.append(node.register_prehook(hook))

    def _listen_after(self, call: BackwardCall, edges: GradientEdges, starts: list[Any]) -> None:
        own_parameters = internals.own_tensors(module)[0] if (module := edges.module()) is not None else {}
        # FSDP and lazy modules put their parameters in place only during the call.
        leaves = {id(tensor): name for name, tensor in own_parameters.items()} | edges.leaves
        call.parameter_paths = tuple(own_parameters)
        counts: dict[str, int] = {}
        seen, unvisited = set(starts), list(dict.fromkeys(starts))
        while unvisited and (leaves or edges.inner):
            node = unvisited.pop()
            feeds = []
            for index, edge in enumerate(node.next_functions):
                target = edge[0]
                if target is None:
                    continue
                is_leaf = type(target) is internals.LEAF_NODE
                path = leaves.get(id(target.variable)) if is_leaf else edges.inner.get(edge)
                if path is not None:
                    feeds.append((index, path))
                    counts[path] = counts.get(path, 0) + 1
                elif not is_leaf and target not in seen and internals.node_number(target) >= edges.first_node:
                    seen.add(target)
                    unvisited.append(target)
            if feeds:
                call.handles.append(node.register_hook(functools.partial(self._on_hook, self._return, call, feeds)))
        call.parts = {
            path: counts[path] for path in (*edges.paths, *edges.inner.values(), *leaves.values()) if path in counts
        }

    @internals.hide_from_dynamo(callees_too=True)
    def _on_hook(self, action: Any, call: BackwardCall, which: Any, grads: Grads, *_: Grads) -> None:
        recorder = self._recorder
        if not recorder.live or torch.compiler.is_compiling():
            return
        try:
            with internals.no_torch_function():
                action(call, which, grads)
        except Exception as error:
            recorder.fault(f"reading the gradients of module {call.frame.path!r}", error)

    def _begin(self, call: BackwardCall) -> bool:
        """Whether the call is open. It opens at most once in a backward pass."""
        recorder = self._recorder
        id = recorder.passes.record_id(call.frame)
        if id is not None and id != call.id:
            call.id, call.step, call.parent = id, recorder.step, recorder.passes.record_id(call.frame.outer)
            call.waiting = dict(call.parts)
            self._open[call] = recorder.passes.current()
        return call in self._open

    def _receive(self, call: BackwardCall, which: tuple[str, int, Any], grads: Grads) -> None:
        path, index, window = which
        grad = grads[index]
        if grad is None or not self._begin(call) or path in call.received:
            return
        if window is not None:
            with internals.unobserved():
                grad = grad.contiguous()
                grad = grad.as_strided(window[0], window[1], grad.storage_offset() + window[2])
        call.received[path] = self._read(call, path, grad, None)

    def _return(self, call: BackwardCall, feeds: list[tuple[int, str]], grads: Grads) -> None:
        if not self._begin(call):
            return
        for index, path in feeds:
            grad = grads[index]
            call.waiting[path] -= 1
            if grad is not None and call.parts[path] == 1:
                call.returned[path] = self._read(call, path, grad, call.id)
            elif grad is not None:
                # A copy: a reference would stop autograd from reusing the tensor.
                with internals.unobserved() if grad.requires_grad or not is_ordinary(grad) else internals.no_dispatch():
                    call.sums[path] = call.sums[path] + grad if path in call.sums else grad.clone()
        if call.frame.outer is not None and not any(call.waiting.values()):
            self._close(call, accumulated=False)

    def _read(self, call: BackwardCall, path: str, grad: torch.Tensor, producer: int | None) -> Known:
        values = self._recorder.values
        known = values.read(grad, "gradient", call.choice if producer is None else call.choice_for(path), producer)
        if self._adds_rows and (producer is None or path not in call.parameter_paths):
            add_rows_of(values, grad, known, "gradient", call.choice)
        return known

    def _close(self, call: BackwardCall, accumulated: bool, flags: tuple[str, ...] = ()) -> None:
        recorder, frame = self._recorder, call.frame
        del self._open[call]
        sums, received, returned = call.sums, call.received, call.returned
        call.sums, call.received, call.returned = {}, {}, {}
        for path, total in sums.items():
            returned[path] = self._read(call, path, total, call.id)
        line: Call = CallLine(call.id, "module", "backward", frame.path, call.op, call=frame.call, root=frame.root)
        line.parent, line.forward, line.thread = call.parent, frame.id, recorder.thread().number
        line.flags = flags
        line.inputs = [(path, received[path], "gradient", False) for path in call.output_paths if path in received]
        line.outputs = [(path, returned[path], "gradient", False) for path in call.parts if path in returned]
        if accumulated and (module := call.module()) is not None:
            for tensor, role, name in recorder.names.constants(module):
                if role == "parameter" and tensor.is_leaf and tensor.grad is not None:
                    known = recorder.values.read(tensor.grad, "gradient", call.choice.for_parameters(), call.id)
                    line.outputs.append((f"{name}.grad", known, "gradient", True))
        recorder.emit(line, frame.source, call.step)

    def _end_step(self) -> None:
        """The passes of other threads go on into the next step."""
        recorder = self._recorder
        is_in_pass = recorder.thread().backward_depth or internals.current_node() is not None
        own = recorder.passes.current_id() if is_in_pass else None
        self._close_open(lambda each: each is None or each.id == own, accumulated=False)

    def _close_open(
        self, is_due: Callable[[BackwardPass | None], bool], accumulated: bool, flags: tuple[str, ...] = ()
    ) -> None:
        """Close the calls that still wait, inner ones first. The last record of a root also gets each `.grad`."""
        calls = [call for call, running in reversed(self._open.copy().items()) if is_due(running)]
        last_of_root = {call.frame.path: call for call in calls if call.frame.outer is None}
        for call in calls:
            try:
                with internals.no_torch_function():
                    self._close(call, accumulated and last_of_root.get(call.frame.path) is call, flags)
            except Exception as error:
                self._recorder.fault(f"reading the gradients of module {call.frame.path!r}", error)

    @internals.hide_from_dynamo(callees_too=True)
    def _begin_pass(self, create_graph: bool) -> BackwardPass:
        recorder = self._recorder
        thread = recorder.thread()
        if recorder.live and not recorder.passes.is_inner(thread):
            thread.claim_nodes_for(thread.frame)  # or the loss's nodes would be looked for among another thread's
        running = recorder.passes.begin(thread, create_graph)
        recorder.sync_mode()
        return running

    @internals.hide_from_dynamo(callees_too=True)
    def _end_pass(self, running: BackwardPass, accumulated: bool, raised: str | None) -> None:
        """`raised` names the class of the error that ended the pass."""
        recorder = self._recorder
        try:
            if raised is not None and recorder.live:
                recorder.note(
                    f"A backward pass in step {recorder.step} raised {raised}, and left gradients unfinished."
                )
            self._close_open(lambda each: each is running, accumulated and not raised, ("raised",) if raised else ())
        finally:
            recorder.passes.end(running)
            recorder.sync_mode()


def _made_since(node: Any, first_number: int) -> bool:
    return node is not None and internals.node_number(node) >= first_number
