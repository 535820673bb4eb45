"""Records each optimizer update like a module call, so that L0 checks it too."""

import contextlib
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from npu_probe.recording.context import Call
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors, is_setting, split, to_json
from npu_probe.storage.format import GRAD_SCALE, CallLine

_MAY_BE_TENSORS = ("lr", "betas", "momentum", "weight_decay", "eps")  # a group may also hold state, which is no setting


class _Update(NamedTuple):
    call: Call
    step: int
    thread: int  # its ident


class Updates:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open: dict[Optimizer, _Update] = {}
        recorder.before_step_ends(self._finish_open)

    def _finish_open(self) -> None:
        """An optimizer's own hooks run ahead of ours, and one of them may end the step."""
        for optimizer, update in self._open.copy().items():
            if not internals.open_updates(optimizer, update.thread):
                self._mark_raised(optimizer)
            elif update.thread == threading.get_ident():
                self._hook(self._after)(optimizer)

    def _mark_raised(self, optimizer: Optimizer) -> None:
        """No hook follows an update that raises, so it is found later, still open."""
        if (update := self._open.pop(optimizer, None)) is not None:
            update.call.flags += ("raised",)
            self._recorder.emit(update.call, None, update.step)

    def install(self) -> Callable[[], None]:
        undo = contextlib.ExitStack()
        if self._recorder.config.level in ("mix", "L0"):
            undo.callback(register_optimizer_step_pre_hook(self._hook(self._before)).remove)
            undo.callback(register_optimizer_step_post_hook(self._hook(self._after)).remove)
        return undo.close

    def _hook(self, action: Callable[[Optimizer], None]) -> Callable[..., None]:
        recorder = self._recorder

        @internals.hide_from_dynamo(callees_too=True)
        def hook(optimizer: Optimizer, *_: object) -> None:
            if torch.compiler.is_compiling() or not (
                optimizer in self._open or recorder.wants("optimizer", recorder.root)
            ):
                return
            if internals.is_inner_update(optimizer):
                return
            try:
                with internals.no_torch_function():
                    action(optimizer)
            except Exception as error:
                recorder.fault("reading an optimizer's update", error)

        return hook

    def _parameters(self, optimizer: Optimizer) -> list[tuple[str, torch.Tensor]]:
        updated = (p for group in optimizer.param_groups for p in group["params"])
        return [(self._recorder.values.name_of(p) or str(n), p) for n, p in enumerate(updated) if p.grad is not None]

    def _before(self, optimizer: Optimizer) -> None:
        recorder = self._recorder
        self._mark_raised(optimizer)
        step = recorder.step
        call: Call = CallLine(
            recorder.next_id(), "module", "optimizer", "", type(optimizer).__name__, root=recorder.root
        )
        choice = recorder.selection.choose("", call.op)
        if not (choice.record and recorder.wants("optimizer", call.root)):
            return
        call.thread = recorder.thread().number
        settings: Tensors = []
        for number, group in enumerate(optimizer.param_groups):
            suffix = f" of group {number}" if number else ""
            for key, setting in group.items():
                if key != "params" and is_setting(setting):
                    call.arguments[f"{key}{suffix}"] = to_json(setting)
                elif key in _MAY_BE_TENSORS:
                    split(setting, f"{key}{suffix}", settings, call.arguments)
        if isinstance(scale := vars(optimizer).get("grad_scale"), torch.Tensor):  # GradScaler's, for a fused step
            settings.append((GRAD_SCALE, scale))
        for name, parameter in self._parameters(optimizer):
            call.inputs.append((name, recorder.values.read(parameter, "parameter", choice), "parameter", True))
            if (grad := parameter.grad) is not None:
                known = recorder.values.read(grad, "gradient", choice.for_parameters())
                call.inputs.append((f"{name}.grad", known, "gradient", False))
        for path, tensor in settings:
            call.inputs.append((path, recorder.values.read(tensor, "activation", choice), "activation", False))
        self._open[optimizer] = _Update(call, step, threading.get_ident())

    def _after(self, optimizer: Optimizer) -> None:
        if (opened := self._open.pop(optimizer, None)) is None:
            return
        recorder, (call, step, _) = self._recorder, opened
        choice = recorder.selection.choose("", call.op)
        for name, parameter in self._parameters(optimizer):
            # An optimizer may write through `.data`, which L0 cannot see.
            known = recorder.values.read(parameter, "parameter", choice, call.id, doubt=not recorder.sees_operators)
            call.outputs.append((name, known, "parameter", True))
        recorder.emit(call, recorder.call_sites.caller(), step)
