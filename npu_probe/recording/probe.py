"""`capture`, and the Probe that owns everything a capture installs."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from npu_probe.ascend.kernel_dump import require_runtime
from npu_probe.ascend.npugraph import patch_when_used
from npu_probe.config import Config
from npu_probe.errors import ConfigError, ProbeError, warn
from npu_probe.recording.active import Capture, activate
from npu_probe.recording.following.follower import Follower, leading_rank
from npu_probe.recording.following.gradients import FollowedGradients
from npu_probe.recording.following.modules import FollowedModules
from npu_probe.recording.following.weights import FollowedWeights
from npu_probe.recording.identity import Identity, identify, open_writer
from npu_probe.recording.leftovers import LeftoverModes
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals, patches
from npu_probe.recording.shims.mode_keys import keep_mode_keys
from npu_probe.recording.sources.compiled.watching import watch_compiled_functions
from npu_probe.recording.sources.direct_collectives import DirectCollectives
from npu_probe.recording.sources.gradients import Gradients
from npu_probe.recording.sources.graphs.source import DeviceGraphs
from npu_probe.recording.sources.modules import ModuleSource
from npu_probe.recording.sources.operators import OperatorMode
from npu_probe.recording.sources.own_calls import OwnCalls
from npu_probe.recording.sources.targeted.description import Description
from npu_probe.recording.sources.targeted.in_graph import save_in_graph, unseen_block
from npu_probe.recording.sources.targeted.stages import Stages
from npu_probe.recording.sources.targeted.targets import Targets, check_name
from npu_probe.recording.sources.targeted.watches import Watches
from npu_probe.recording.sources.updates import Updates
from npu_probe.recording.stepping import Stepper
from npu_probe.recording.switch import Switch
from npu_probe.storage.following import make_capture_config, open_leader

PathLike = str | os.PathLike[str]


class Probe:
    """A running capture. It records from its creation until `close`, which undoes all that it installed."""

    active: ClassVar[Probe | None] = None  # the one that watches eager code
    open_probes: ClassVar[list[Probe]] = []
    watches_eager_code: ClassVar[bool] = True
    first_step = 0
    gives_way: ClassVar[bool] = False  # another capture may take over for a while
    watches_all_threads: ClassVar[bool] = False  # also their operators outside the model's calls
    module_source: ClassVar[type[ModuleSource]] = ModuleSource

    def __init__(self, config: Config, models: list[nn.Module] | None, file: PathLike | None = None) -> None:
        """`file` is where `config` came from. Edits of its `enabled` pause and resume the probe."""
        running = self._displaced = Probe.active if self.watches_eager_code else None
        if running is not None and not running.gives_way:
            raise ProbeError(
                f"A capture into {running.config.dump_path} is running. Close it before you start another."
            )
        if config.level == "L2":
            require_runtime()
        if config.torchair is not None and not self.gives_way:
            warn("The section `torchair` works only under NPU_PROBE. In code, use the functions of npu_probe.ascend.")
        if config.monitor is not None:
            warn("A capture ignores the section `monitor`. Use npu_probe.monitor, or NPU_PROBE.")
        self.config: Config = config
        self._recorder: Recorder | None = None  # stays None on a rank that is not selected
        self._capture: Capture | None = None
        self._targets: Targets | None = None
        self._modules: ModuleSource | None = None
        self._watches: Watches | None = None
        self._stages: Stages | None = None
        self._follower: Follower | None = None
        self._leftovers: LeftoverModes | None = None
        self._undo = contextlib.ExitStack()
        identity = self._identify()
        if identity.rank is None or identity.rank in config.ranks:
            followed = None if config.follow is None else open_leader(config.follow)
            leader = None if followed is None else leading_rank(followed, identity.rank, identity.world_size)
            recorder = self._recorder = Recorder(
                config, open_writer(config, identity), models, self.watches_all_threads
            )
            stepper = Stepper(recorder)
            self._follower = None if leader is None else Follower(recorder, *leader)
            self._capture = Capture(recorder, stepper)
            if file is not None:
                stepper.at_root_calls(Switch(file, config, recorder.add_switch()).look)
            self._install(recorder, stepper)
        elif not any(rank in config.ranks for rank in range(identity.world_size)):
            warn(f"Nothing is recorded: `ranks` is {config.ranks}, and this run has {identity.world_size} rank(s).")
        if running is not None and running._recorder is not None:
            running._recorder.set_displaced(True)
        if self.watches_eager_code:
            _make_active(self)
        Probe.open_probes.append(self)
        atexit.register(self.close)

    def _identify(self) -> Identity:
        return identify()

    def _install(self, recorder: Recorder, stepper: Stepper) -> None:
        follower, watches = self._follower, Watches(recorder)
        gradients = Gradients(recorder) if follower is None else FollowedGradients(recorder, follower)
        modules = self._modules = self.module_source(recorder, stepper, gradients, watches)
        self._targets = Targets(recorder, modules)
        own_calls = OwnCalls(recorder, stepper, modules.observe)
        modules.on_lone_part = own_calls.catch_next_call
        for source in (stepper, gradients, modules, own_calls, self._targets, Updates(recorder)):
            self._undo.callback(source.install())
        self._undo.callback(DirectCollectives(recorder).install())
        self._undo.callback(patch_when_used())
        self._undo.callback(keep_mode_keys())
        self._undo.callback(watch_compiled_functions())
        self._undo.callback(patches.observe_triton_launches(lambda: recorder.values.doubt()))
        self._undo.callback(patches.observe_inductor_runs(lambda: recorder.values.doubting()))
        self._watches = watches
        recorder.before_step_ends(watches.end_step)
        self._undo.callback(patches.admit_higher_order_operators(OperatorMode))
        self._stages = Stages(recorder, OperatorMode(recorder, self._watches))
        if follower is not None and isinstance(gradients, FollowedGradients):
            weights = FollowedWeights(recorder, follower)
            self._undo.callback(weights.install())
            followed = FollowedModules(recorder, follower, weights, gradients)
            modules.record = functools.partial(followed.record, modules.record)  # type: ignore[method-assign]
            self._stages.on_results = followed.take_stage_results
        if recorder.sees_operators or self.config.watch:
            recorder.threads.use_mode(self._stages.mode)
        recorder.thread().keeps_mode = True
        recorder.open_step(self.first_step)
        self._undo.callback(DeviceGraphs(recorder, stepper).install())

    def step(self) -> None:
        """End this step and begin the next."""
        if self._capture is not None:
            self._capture.stepper.advance()

    def pause(self) -> None:
        """Stop recording until `resume`. Steps are still counted."""
        if self._recorder is not None:
            self._recorder.set_paused(True)

    def resume(self) -> None:
        if self._recorder is not None:
            self._recorder.set_paused(False)

    @internals.hide_from_dynamo(callees_too=True)
    def save(self, name: str, value: object, backward: bool = True) -> None:
        """Record a tensor, array, number, string or a nest of them, and with `backward` also their gradients."""
        if torch.compiler.is_dynamo_compiling():
            save_in_graph(name, value, backward)
        elif self._targets is not None:
            self._targets.save(name, value, backward)

    def watch(self, tensor: torch.Tensor, name: str, limit: int | None = None, full: bool = False) -> None:
        """Record each change of the tensor's memory, `limit` at most, with the operator and its line.

        With `full`, the content before and after is saved too. On a device, each operator then waits for it.
        """
        check_name(name, "watch(tensor, name)")
        if limit is not None and (type(limit) is not int or limit < 1):
            raise ConfigError(f"`limit` cannot be {limit!r}. Give a whole number from 1 up, or None.")
        if self._recorder and self._watches and self._stages:
            self._watches.add(tensor, name, limit, full)
            self._recorder.threads.use_mode(self._stages.mode)
            self._recorder.sync_mode()

    def unwatch(self, name: str) -> None:
        """End a watch. One that has ended already, or never began, is passed over."""
        if self._watches is not None:
            self._watches.remove(name)

    def stage(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Make a `with` block one record, with the tensors that enter and leave it."""
        if torch.compiler.is_compiling():
            return unseen_block(name)
        check_name(name, "stage(name)")
        return contextlib.nullcontext() if self._stages is None else self._stages.stage(name)

    def kernel(
        self, name: str, stages: Sequence[Mapping[str, Any]], args: Sequence[Any]
    ) -> contextlib.AbstractContextManager[None]:
        """Put the launch of a fused kernel in a `with` block, and each of its stages becomes a record.

        A stage is like `{"name": "up", "op": "MatMul", "inputs": {"x": 0, "w": 1}, "outputs": {"h": 2}}`, where the
        numbers are positions in `args`.
        """
        if torch.compiler.is_compiling():
            return unseen_block(name)
        check_name(name, "kernel(name, stages, args)")
        description = Description(name, stages, args)
        return contextlib.nullcontext() if self._stages is None else self._stages.kernel(name, description)

    def trace(self, owner: object, attribute: str, name: str | None = None) -> Callable[[], None]:
        """Record each call of `owner.attribute` like a module's, until the probe closes. Returns an earlier undo."""
        return self._targets.trace(owner, attribute, name or attribute) if self._targets else lambda: None

    def flush(self) -> None:
        """Wait until everything recorded so far is on disk."""
        if self._recorder is not None:
            self._recorder.writer.flush()
            self._recorder.raise_late_errors()

    def close(self) -> None:
        """End the last step, finish the dump and remove every hook. A second call does nothing.

        Any thread may call it. Other threads drop the dispatch mode at their next module call.
        """
        recorder = self._recorder
        try:
            if recorder is not None:
                recorder.end_step()
            if self._watches is not None:
                self._watches.report_unmatched()
            if self._follower is not None:
                self._follower.close()
        finally:
            if recorder is not None:
                recorder.refuse_records()
                self._leftovers = LeftoverModes(recorder)
            self._detach()
            if self._leftovers is not None:
                self._leftovers.sweep()
                self._leftovers.wait_for_threads()
            if recorder is not None:
                _report_emptiness(recorder)
                recorder.writer.close()
                recorder.raise_late_errors()

    def _detach(self) -> None:
        recorder, self._recorder, self._capture, self._targets = self._recorder, None, None, None
        if self in Probe.open_probes:
            Probe.open_probes.remove(self)
        self._modules = self._watches = self._stages = self._follower = None
        atexit.unregister(self.close)
        self._undo.close()
        if recorder is not None:
            recorder.close()
        if Probe.active is self:
            resumed = self._displaced if self._displaced in Probe.open_probes else None
            _make_active(resumed)
            if resumed is not None and resumed._recorder is not None:
                resumed._recorder.set_displaced(False)

    def __enter__(self) -> Probe:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _make_active(probe: Probe | None) -> None:
    Probe.active = probe
    activate(None if probe is None else probe._capture)


def _report_emptiness(recorder: Recorder) -> None:
    config = recorder.config
    unmatched = ", ".join(recorder.selection.unmatched())
    if recorder.skipped is not None and not recorder.skipped.have_run and config.follow is None:
        unused = f"Nothing ran inside a function that `skip_inside` names ({', '.join(config.skip_inside)})."
        recorder.note(unused)
        warn(f"{unused} Patterns are globs on bare function names.")
    if not (recorder.recorded_any or recorder.writer.failed or recorder.has_device_failed):
        causes = [f"{unmatched} matched nothing"] if unmatched and config.include else []
        if recorder.paused or not recorder.enabled:
            causes.append("recording was paused" if recorder.enabled else "`enabled` is false")
        if recorder.warms_up:
            causes.append("no model was called outside the functions that `skip_inside` names")
        if config.steps.ranges:
            causes.append(f"`steps` is {config.steps}, and the run ended in step {recorder.step}")
        cause = "; ".join(causes) or "no selected call ran. At L0, call `model(x)`, not `model.forward(x)`"
        message = f"Nothing was recorded in {config.dump_path}: {cause}."
    elif unmatched:
        message = f"The {unmatched} matched nothing. Patterns are globs on whole module paths and operator names."
    else:
        return
    recorder.note(message)
    warn(message)


def _leave_in_child() -> None:
    """A forked child inherits the hooks and the mode, but not the writer's thread, and the dump is not its own."""
    for probe in list(Probe.open_probes):
        probe._detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)


def as_models(model: object) -> list[nn.Module] | None:
    if model is None:
        return None
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not models or not all(isinstance(each, nn.Module) for each in models):
        raise ConfigError(
            f"`model` cannot be this {type(model).__name__}. Give an nn.Module, a list of them, or None for all."
        )
    return models


def capture(
    model: nn.Module | Iterable[nn.Module] | PathLike | None = None,
    dump_path: PathLike | None = None,
    *,
    config: PathLike | None = None,
    **options: Any,
) -> Probe:
    """Record what each module and operator computes, until the block ends or the probe is closed.

        with npu_probe.capture(model, "runs/npu") as probe:
            for batch in loader:
                model(**batch).loss.backward()
                probe.step()

    `model` is a module, a list of them, or None for every module that runs. `config` is a JSON, TOML or YAML
    file of options, and keywords beat it. docs/reference/recording.md lists the options.
    """
    if isinstance(model, str | os.PathLike) and dump_path is None:
        model, dump_path = None, model
    return Probe(make_capture_config(config, {**options, "dump_path": dump_path}), as_models(model), config)


def flush() -> None:
    """Wait until everything that this process has recorded so far is on disk."""
    for probe in list(Probe.open_probes):
        probe.flush()


@internals.hide_from_dynamo(callees_too=True)
def save(name: str, value: object, backward: bool = True) -> None:
    """`Probe.save` on the active probe. It does nothing without one."""
    if torch.compiler.is_dynamo_compiling():
        save_in_graph(name, value, backward)
    elif not torch.compiler.is_compiling() and Probe.active is not None:
        Probe.active.save(name, value, backward)
