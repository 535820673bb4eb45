"""What all parts of a following run share: the leader's current step, and the marks that the judge needs."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from npu_probe.collector import collector_paused
from npu_probe.errors import DumpError, warn
from npu_probe.layouts.ranks.steps import is_whole_job
from npu_probe.layouts.tokens.steps import stretches
from npu_probe.numerics.dtypes import LEAST_LOSS_SCALE
from npu_probe.recording.context import Call, Frame
from npu_probe.recording.following.leader import LeaderStep
from npu_probe.recording.following.ranks import has_same_data, merged_records, merged_stretches, takes_micro_batches
from npu_probe.recording.following.swaps import load_like
from npu_probe.recording.following.tokens import TokenLeader, batch_given, differs_in_layout
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors
from npu_probe.recording.values.memory import geometry_of
from npu_probe.recording.values.readable import is_ordinary
from npu_probe.storage import format as fmt
from npu_probe.storage.following import leader_id
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value


def leading_rank(run: Run, rank: int | None, world_size: int) -> tuple[Run, int, bool]:
    """The dump and its rank that this process follows, and whether that rank stands for all.

    A single process follows a single rank, whatever its number, or else the whole job.
    """
    if len(run.ranks) == 1 and not rank:
        return run, run.ranks[0], False
    if world_size == 1 and is_whole_job(run):
        return run, 0, True
    if rank is None or rank not in run.ranks:
        raise DumpError(f"{run.path} has no rank {rank} to follow. Start the ranks that it has: {run.ranks}.")
    return run, rank, False


class Follower:
    """Follows one rank of a dump or all of them, and holds the index of one step."""

    def __init__(self, recorder: Recorder, run: Run, rank: int, merges_ranks: bool) -> None:
        self._recorder, self._run, self._rank, self._merges_ranks = recorder, run, rank, merges_ranks
        self._step: LeaderStep | None = None
        self._taken: dict[tuple[Content, torch.dtype], str] = {}  # the fingerprint of each value as it was taken
        self._by_micro_batch = False  # the leader's ranks had what this run is given call by call
        self._is_new = True  # no model has been called yet
        self._by_token: TokenLeader | None = None  # in the place of the step, if the leader has another layout
        self._stretches = merged_stretches(run) if merges_ranks else (records for _, records in stretches(run, rank))
        self._followed: set[int] = set()
        self._said: set[str] = set()
        self._factor: float | None = None
        recorder.before_step_ends(self._end_step)

    def leader(self) -> LeaderStep:
        """The leader's records of the current step."""
        if self._step is None:
            step = self._recorder.step
            with collector_paused():
                self._step = self._by_token or LeaderStep(self._records(step))
            self._followed.add(step)
            self.mark(fmt.FOLLOWS, None, leader=leader_id(self._run.header(self._rank)))
            if self._by_token is None and step not in self._run.steps_of(self._rank):
                self.say("step", f"{self._run.path} has no step {step}, so the run goes on by itself.")
        return self._step

    def _records(self, step: int) -> Iterable[Record]:
        if self._merges_ranks:
            return merged_records(self._run, step, self._by_micro_batch)
        return self._run.records(step, self._rank)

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

    def new_pass(self, given: Tensors) -> None:
        """Before a call of a model with these arguments. The very first settles whether it is followed by token."""
        self._factor, leader, is_first, self._is_new = None, self.leader(), self._is_new, False
        if is_first and self._merges_ranks and takes_micro_batches(leader.records, given):
            self._by_micro_batch = True
            self._step = leader = LeaderStep(self._records(self._recorder.step))
        if not (is_first or self._by_token) or (batch := batch_given(given)) is None:
            return
        if is_first and not differs_in_layout(self._with_tokens(leader, given), batch):
            return
        if self._by_token is None or (self._by_token.has_updates and not self._by_token.updates):
            self._step = self._by_token = TokenLeader(next(self._stretches, []))
        if lacking := self._by_token.begin(batch, self._recorder.root, self._recorder.call_counts):
            self.say("tokens", f"{self._run.path} lacks {lacking:,} of the tokens of a call, which are not followed.")

    def _with_tokens(self, leader: LeaderStep, given: Tensors) -> list[Record]:
        """The leader's first records, in which its tokens can be read. Of a job: none if it was given the same."""
        if not self._merges_ranks:
            return leader.records
        return [] if has_same_data(leader.records, given) else next(merged_stretches(self._run), [])

    def load(self, value: Value | None, own: torch.Tensor) -> torch.Tensor | None:
        """`load_like`. Most values cross several edges, and are read from the dump only at the first."""
        if value is None or not (own.is_cpu and is_ordinary(own)):
            return load_like(value, own)
        key, meter = (value.content, own.dtype), self._recorder.values.meter
        if key in self._taken and self._taken[key] == meter.fingerprint(own, geometry_of(own)):
            return None
        taken = load_like(value, own)
        held = own if taken is None else taken
        if type(value.content) is Content and (fingerprint := meter.fingerprint(held, geometry_of(held))):
            self._taken[key] = fingerprint
        return taken

    def gradient_factor(self, theirs: Value, own: torch.Tensor) -> float:
        """The follower's loss scale over the leader's, as the first gradient after a forward pass shows it."""
        if self._factor is None:
            with internals.unobserved():
                ratio = float(own.double().norm()) / (theirs.norm or math.inf)
            power = 2.0 ** round(math.log2(ratio)) if 0 < ratio < math.inf else 1.0
            self._factor = power if max(power, 1 / power) >= LEAST_LOSS_SCALE else 1.0
        return self._factor

    def _end_step(self) -> None:
        step, self._step, self._taken = self._step, None, {}
        if step is not None and step.unvisited:
            calls = f"{len(step.unvisited)} more of the model's calls in step {self._recorder.step}"
            self.say("calls", f"{self._run.path} has {calls} than this run has made.")

    def close(self) -> None:
        steps = [] if self._by_token else self._run.steps_of(self._rank)
        if left := [step for step in steps if step not in self._followed and step in self._recorder.config.steps]:
            self.say("end", f"The run has ended without following step {left[0]} of {self._run.path}.")
