"""Follows the calls of modules and traced functions.

The recorder must see the follower's own values, so each swap lies just behind it, in the direction of the data:

    tap -> [recorded: swap inputs -> the module -> tap] -> swap results

A tap changes nothing in forward, and gives the leader's gradient in backward.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from npu_probe.recording.context import Frame
from npu_probe.recording.following import swaps
from npu_probe.recording.following.draws import FollowedDraws, draws_to_follow, generator_state
from npu_probe.recording.following.follower import Follower
from npu_probe.recording.following.weights import FollowedWeights
from npu_probe.recording.naming import Named, innermost, positional_names
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors, split
from npu_probe.storage import format as fmt
from npu_probe.storage.following import is_stage_result
from npu_probe.storage.records import Record, Value

_NOTHING = contextlib.nullcontext()
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_Record = Callable[[Any, nn.Module, Named, tuple[Any, ...], dict[str, Any]], Any]


class FollowedModules:
    """Stands in front of the recorder's `record`, which makes a call and records its inputs and results."""

    def __init__(self, recorder: Recorder, follower: Follower, weights: FollowedWeights) -> None:
        self._recorder, self._follower, self._weights = recorder, follower, weights
        self._generators = threading.local()  # `state` is that of the generators at the last edge

    def record(
        self, record: _Record, original: Any, module: nn.Module, named: Named, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        recorder, theirs = self._recorder, None
        if recorder.live and recorder.tape is None and not internals.transforms_active():
            with recorder.guarded(f"following module {named.path!r}"):
                theirs = self._find(module, named, args)
        if theirs is None:
            return record(original, module, named, args, kwargs)
        call = _FollowedCall(
            self._recorder, self._follower, theirs, named.argument_names or positional_names(module.forward)
        )

        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with call.inputs_changed(call.swap_input, args, kwargs) as (args, kwargs), self._drawing(module, theirs):
                result = original(module, *args, **kwargs)
            with recorder.guarded(f"following module {named.path!r}"):
                result = call.tap_results(result)
            return result

        with call.inputs_changed(call.tap_input, args, kwargs) as (args, kwargs):
            result = record(run, module, named, args, kwargs)
        with recorder.guarded(f"following module {named.path!r}"):
            call.take_writes(innermost(module))
            result = swaps.changed(result, "output", call.swap_result)
        return result

    def take_stage_results(self, frame: Frame, results: Tensors) -> None:
        """A `with` block has no call to stand in, so what leaves it is changed where it lies."""
        theirs = self._follower.leader().call(frame.path, frame.call)
        values = {value.path: value for value in theirs.outputs if is_stage_result(value)} if theirs else {}
        for path, own in results:
            swaps.overwrite(own, swaps.load_like(values.get(path), own))

    def _find(self, module: nn.Module, named: Named, args: tuple[Any, ...]) -> Record | None:
        """The leader's record of the call that is about to be made."""
        recorder, leader, thread = self._recorder, self._follower.leader(), self._recorder.thread()
        if (node := internals.current_node()) is not None:
            root = thread.frame.root if thread.frame else recorder.origin_of(thread, node).root
            with internals.unobserved():
                return leader.repeated_call(named.path, root, next(filter(torch.is_tensor, args), None))
        self._note_draws()
        number = recorder.call_counts[named.path, False]
        if thread.frame is None:
            self._follower.new_pass()
            if number == 0:
                self._weights.take(module)
        theirs = leader.call(named.path, number)
        if theirs is None and recorder.selection.choose(named.path, named.op).record:
            what = f"call {number} of {named.path or 'the model'} in step {recorder.step}"
            self._follower.say("call", f"The followed dump has no {what}. Calls that it lacks are not followed.")
        return theirs

    def _note_draws(self) -> None:
        """Marks the code that has run since the last edge, if it drew random numbers."""
        state = generator_state()
        if state != getattr(self._generators, "state", state):
            self._follower.mark(fmt.DREW, self._recorder.thread().frame)
        self._generators.state = state

    @contextlib.contextmanager
    def _drawing(self, module: nn.Module, theirs: Record) -> Iterator[None]:
        leader, thread = self._follower.leader(), self._recorder.thread()
        frame, draws = thread.frame, draws_to_follow(module, theirs, leader.draws_of(theirs))
        backward = next(iter(leader.backward_of(theirs)), None)

        def on_followed() -> None:
            self._generators.state = generator_state()

        with FollowedDraws(draws, backward, lambda: thread.frame is frame, on_followed) if draws else _NOTHING:
            yield
        if frame is not None and not frame.recomputed:
            self._note_draws()


class _FollowedCall:
    """One call of the follower, beside the leader's record of it."""

    def __init__(self, recorder: Recorder, follower: Follower, theirs: Record, names: tuple[str, ...]) -> None:
        self._recorder, self._follower, self._theirs, self._names = recorder, follower, theirs, names
        self._inputs = {value.path: value for value in theirs.inputs if value.role not in ("parameter", "buffer")}
        self._outputs = {value.path: value for value in theirs.outputs}
        self._backward = follower.leader().backward_of(theirs)
        self._written: dict[str, torch.Tensor] = {}  # the inputs that the leader's call changed in place
        self._in_place: dict[int, str] = {}  # the paths of the results that are such inputs, by their ids
        # By the id of each tap and swap of an input: what it stands for, itself, and its version at first.
        self._stands_for: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}
        self._first_node = internals.next_node_number()

    @contextlib.contextmanager
    def inputs_changed(
        self, change: swaps.Change, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[_Arguments]:
        undos: swaps.Undos = []
        once = self._once(change)
        with self._recorder.guarded(f"following the inputs of module {self._theirs.module!r}"):
            names = (*self._names, *map(str, range(len(self._names), len(args))))
            args = tuple(swaps.changed(each, name, once, undos) for name, each in zip(names, args, strict=False))
            kwargs = {name: swaps.changed(each, name, once, undos) for name, each in kwargs.items()}
        self._first_node = internals.next_node_number()
        try:
            yield args, kwargs
        finally:
            for undo in undos:
                undo()

    def _once(self, change: swaps.Change) -> swaps.Change:
        """A tensor that is given twice stays one, unless the leader's two were different."""
        done: dict[tuple[int, object], torch.Tensor] = {}

        def once(path: str, own: torch.Tensor) -> torch.Tensor:
            value = self._inputs.get(path)
            key = id(own), value and value.content
            if key not in done:
                done[key] = change(path, own)
                if done[key] is not own:
                    self._stands_for[id(done[key])] = own, done[key], internals.version(done[key])
            return done[key]

        return once

    def tap_input(self, path: str, own: torch.Tensor) -> torch.Tensor:
        value = self._inputs.get(path)
        if value is None or value.written or not self._backward or type(own) is not torch.Tensor:
            return own
        return swaps.tapped(own, self._on_gradient(path, is_received=False)) if swaps.fits(value, own) else own

    def swap_input(self, path: str, own: torch.Tensor) -> torch.Tensor:
        value = self._check(self._inputs.get(path), own)
        taken = swaps.load_like(value, own)
        if value is not None and value.written:
            self._written[path] = own
            swaps.overwrite(own, taken)
            return own
        return swaps.swapped(own, taken)

    def tap_results(self, result: Any) -> Any:
        """Not those from which the call computed others, as a loss from logits: a tap would miss that gradient."""
        if not (self._backward and torch.is_grad_enabled()):
            return result
        tensors: Tensors = []
        split(result, "output", tensors, {})
        made = [
            own.grad_fn for _, own in tensors if own.grad_fn and internals.node_number(own.grad_fn) >= self._first_node
        ]
        last = set(made) - _behind(made)
        taps = {id(own): own for _, own in tensors}
        for path, own in reversed(tensors):
            if own.grad_fn in last and swaps.fits(self._outputs.get(path), own):
                if any(own is each for each in self._written.values()):  # the caller may go on with its own name for it
                    self._in_place[id(own)] = path
                else:
                    taps[id(own)] = swaps.tapped(own, self._on_gradient(path, is_received=True))
        return swaps.changed(result, "output", lambda _, own: taps.get(id(own), own))

    def take_writes(self, module: nn.Module) -> None:
        """Of what the call changed in place. Only the leader's record tells which that is."""
        for key, (own, stand_in, version) in reversed(self._stands_for.copy().items()):
            if internals.version(stand_in) != version:  # the leader's kernel wrote there unseen, or elsewhere
                swaps.overwrite(own, stand_in)
                del self._stands_for[key]
        buffers = internals.own_tensors(module)[1]
        for value in self._theirs.outputs:
            changed = buffers.get(value.path) if value.role == "buffer" else self._written.get(value.path)
            if value.written and changed is not None:
                swaps.overwrite(changed, swaps.load_like(value, changed))

    def swap_result(self, path: str, own: torch.Tensor) -> torch.Tensor:
        if self._in_place.get(id(own)) == path:
            swaps.tap_node(own, self._on_gradient(path, is_received=True))
        while id(own) in self._stands_for:  # an input that is handed on: later gradients must not pass through its tap
            own = self._stands_for[id(own)][0]
        taken = swaps.load_like(self._check(self._outputs.get(path), own), own)
        if taken is not None and any(own.is_set_to(each) for each in self._written.values() if swaps.is_plain(each)):
            swaps.overwrite(own, taken)
            return own
        return swaps.swapped(own, taken)

    def _check(self, value: Value | None, own: torch.Tensor) -> Value | None:
        if value is not None and swaps.is_plain(own) and value.shape != own.shape:
            shapes = f"{list(own.shape)}, and {list(value.shape)} in the followed dump"
            where = f"`{value.path}` of {self._theirs.module or 'the model'}"
            self._follower.say("shape", f"{where} has the shape {shapes}. Values of other shapes are not followed.")
        return value

    def _on_gradient(self, path: str, is_received: bool) -> Callable[[torch.Tensor], torch.Tensor]:
        recorder, follower, passes = self._recorder, self._follower, deque(self._backward)

        def replace(own: torch.Tensor) -> torch.Tensor:
            taken = None
            with recorder.guarded("following a gradient"):
                record = passes.popleft() if passes and recorder.live and not own.requires_grad else None
                ports = (record.inputs if is_received else record.outputs) if record else ()
                if (value := next((each for each in ports if each.path == path), None)) is not None:
                    taken = swaps.load_like(value, own, follower.gradient_factor(value, own))
            return own if taken is None else taken

        return replace


def _behind(nodes: list[Any]) -> set[Any]:
    """The autograd nodes that these lead to, as far back as the oldest of them."""
    found: set[Any] = set()
    unvisited, oldest = list(nodes) if len(nodes) > 1 else [], min(map(internals.node_number, nodes), default=0)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in found and internals.node_number(node) >= oldest:
                found.add(node)
                unvisited.append(node)
    return found
