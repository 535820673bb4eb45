"""What all parts of a following run share: the leader's current step, and the marks that the judge needs."""

import math
from typing import Any

import torch

from npu_probe.errors import DumpError, warn
from npu_probe.recording.context import Call, Frame
from npu_probe.recording.following.leader import LeaderStep
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.storage import format as fmt
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Value

_LEAST_LOSS_SCALE = 100.0  # a smaller factor between two runs' first gradients is more likely a fault


def leading_rank(run: Run, rank: int | None) -> tuple[Run, int]:
    """The dump and its rank that this process follows. A single process follows a single rank, whatever its number."""
    if len(run.ranks) == 1 and not rank:
        return run, run.ranks[0]
    if rank is None or rank not in run.ranks:
        raise DumpError(f"{run.path} has no rank {rank} to follow. Start the ranks that it has: {run.ranks}.")
    return run, rank


class Follower:
    """Follows one rank of a dump, and holds the index of one step."""

    def __init__(self, recorder: Recorder, run: Run, rank: int) -> None:
        self._recorder, self._run, self._rank = recorder, run, rank
        self._step: LeaderStep | None = None
        self._followed: set[int] = set()
        self._said: set[str] = set()
        self._factor: float | None = None
        recorder.before_step_ends(self._end_step)

    def leader(self) -> LeaderStep:
        """The leader's records of the current step."""
        if self._step is None:
            step = self._recorder.step
            self._step = LeaderStep(self._run.records(step, self._rank))
            self._followed.add(step)
            self.mark(fmt.FOLLOWS, None, run_id=self._run.header().run_id)
            if step not in self._run.steps_of(self._rank):
                self.say("step", f"{self._run.path} has no step {step}, so the run goes on by itself.")
        return self._step

    def mark(self, what: str, frame: Frame | None, **arguments: Any) -> None:
        """Adds a record with no values, inside the frame's own."""
        recorder, outer = self._recorder, frame and frame.nearest_recorded()
        call: Call = fmt.CallLine(recorder.next_id(), "value", "forward", "", what, name=what, flags=(fmt.FOLLOWING,))
        call.arguments, call.root, call.parent = arguments, recorder.root, outer.id if outer else None
        recorder.emit(call, None, recorder.step)

    def say(self, kind: str, message: str) -> None:
        """Warns of the first thing of each kind that could not be followed."""
        if kind not in self._said:
            self._said.add(kind)
            self._recorder.note(message)
            warn(message)

    def new_pass(self) -> None:
        self._factor = None

    def gradient_factor(self, theirs: Value, own: torch.Tensor) -> float:
        """The follower's loss scale over the leader's, as the first gradient after a forward pass shows it."""
        if self._factor is None:
            with internals.unobserved():
                ratio = float(own.double().norm()) / (theirs.norm or math.inf)
            power = 2.0 ** round(math.log2(ratio)) if 0 < ratio < math.inf else 1.0
            self._factor = power if max(power, 1 / power) >= _LEAST_LOSS_SCALE else 1.0
        return self._factor

    def _end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None and step.unvisited:
            calls = f"{len(step.unvisited)} more of the model's calls in step {self._recorder.step}"
            self.say("calls", f"{self._run.path} has {calls} than this run has made.")

    def close(self) -> None:
        steps = self._run.steps_of(self._rank)
        if left := [step for step in steps if step not in self._followed and step in self._recorder.config.steps]:
            self.say("end", f"The run has ended without following step {left[0]} of {self._run.path}.")
