"""Follows the calls of modules, traced functions and stages: finds the leader's record of each, and has it followed."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from npu_probe.recording.context import Frame
from npu_probe.recording.following import swaps
from npu_probe.recording.following.draws import FollowedDraws, draws_to_follow, generator_state
from npu_probe.recording.following.edges import Crossed, FollowedCall
from npu_probe.recording.following.follower import Follower
from npu_probe.recording.following.gradients import FollowedGradients
from npu_probe.recording.following.ports import Port
from npu_probe.recording.following.weights import FollowedWeights
from npu_probe.recording.naming import Named, innermost, positional_names
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors, split_arguments, split_result
from npu_probe.storage import format as fmt
from npu_probe.storage.following import is_stage_result
from npu_probe.storage.records import Record

_NOTHING = contextlib.nullcontext()
_Record = Callable[[Any, nn.Module, Named, tuple[Any, ...], dict[str, Any]], Any]


class FollowedModules:
    """Stands in front of the recorder's `record`, which makes a call and records its inputs and results."""

    def __init__(
        self, recorder: Recorder, follower: Follower, weights: FollowedWeights, gradients: FollowedGradients
    ) -> None:
        self._recorder, self._follower, self._weights, self._gradients = recorder, follower, weights, gradients
        self._crossed, self._port = Crossed(), Port(recorder, follower)
        self._generators = threading.local()  # `state` is that of the generators at the last edge

    def record(
        self, record: _Record, original: Any, module: nn.Module, named: Named, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        recorder, theirs = self._recorder, None
        if recorder.live and recorder.tape is None and not internals.transforms_active():
            with recorder.guarded(f"following module {named.path!r}"):
                theirs = self._find(module, named, args, kwargs)
            if self._port.is_active:
                return self._record_of_port(record, original, module, named, args, kwargs)
        call = None if theirs is None else FollowedCall(recorder, self._follower, self._crossed, theirs)
        backward = [] if theirs is None else self._follower.leader().backward_of(theirs)

        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            """The recorder has read the follower's own inputs by now, and reads its own results next."""
            if call is None or theirs is None:
                result = original(module, *args, **kwargs)
            else:
                names = named.argument_names or positional_names(module.forward)
                with (
                    call.inputs(innermost(module), names, args, kwargs) as (args, kwargs),
                    self._drawing(module, theirs),
                ):
                    result = original(module, *args, **kwargs)
            self._gradients.expect(backward)
            return result

        result = record(run, module, named, args, kwargs)
        if call is not None:
            with recorder.guarded(f"following the results of module {named.path!r}"):
                result = call.results(innermost(module), result)
        return result

    def _record_of_port(
        self, record: _Record, original: Any, module: nn.Module, named: Named, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        recorder, leader, what = self._recorder, self._follower.leader(), f"following module {named.path!r}"
        number, node, call = recorder.call_counts[named.path, False], internals.current_node(), None

        def find(path: str) -> Record | None:
            return leader.call(path, number) if node is None else leader.repeated_call(path, self._root(node), None)

        with recorder.guarded(what):
            call = self._port.call(module, named.path, self._crossed, find)

        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            backward: list[Record] = []
            if call is None:
                result = original(module, *args, **kwargs)
            else:
                names = named.argument_names or positional_names(module.forward)
                with recorder.guarded(what):
                    call.choose_inputs(split_arguments(names, args, kwargs, {}))
                with call.inputs(innermost(module), names, args, kwargs) as (args, kwargs):
                    result = original(module, *args, **kwargs)
                with recorder.guarded(what):
                    backward = call.choose_results(split_result(result, {}))
            if node is None:
                self._note_draws()
            self._gradients.expect(backward)
            return result

        result = record(run, module, named, args, kwargs)
        if call is not None:
            with recorder.guarded(what):
                result = call.results(innermost(module), result)
                if node is None:
                    self._follower.mark(fmt.TOOK, None, module=named.path, call=number, **call.took())
        return result

    def _root(self, node: Any) -> int | None:
        thread = self._recorder.thread()
        return thread.frame.root if thread.frame else self._recorder.origin_of(thread, node).root

    def take_stage_results(self, frame: Frame, results: Tensors) -> None:
        """A `with` block has no call to stand in, so what leaves it is changed where it lies."""
        theirs = None if self._port.is_active else self._follower.leader().call(frame.path, frame.call)
        values = {value.path: value for value in theirs.outputs if is_stage_result(value)} if theirs else {}
        for path, own in results:
            swaps.overwrite(self._recorder, own, swaps.load_like(values.get(path), own))

    def _find(self, module: nn.Module, named: Named, args: tuple[Any, ...], kwargs: Any) -> Record | None:
        """The leader's record of the call that is about to be made."""
        recorder, leader, thread = self._recorder, self._follower.leader(), self._recorder.thread()
        if (node := internals.current_node()) is not None:
            with internals.unobserved():
                return leader.repeated_call(named.path, self._root(node), next(filter(torch.is_tensor, args), None))
        self._note_draws()
        number = recorder.call_counts[named.path, False]
        if thread.frame is None:
            self._follower.new_pass(split_arguments(positional_names(module.forward), args, kwargs, {}))
            if number == 0:
                self._port.meet(module, named.path)
                self._weights.take(module)
        theirs = self._follower.leader().call(named.path, number)
        if theirs is None and not self._port.is_active and recorder.selection.choose(named.path, named.op).record:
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
