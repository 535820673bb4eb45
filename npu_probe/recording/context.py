"""Where each thread is: its open module calls, and which forward call made each autograd node."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch
from torch import nn

from npu_probe.recording.call_sites import Source
from npu_probe.recording.shims import internals
from npu_probe.recording.values.edges import Edges
from npu_probe.recording.values.memory import Known
from npu_probe.short_path import share, with_shared_slots
from npu_probe.storage.format import CallLine

Call = CallLine[Known]
_NODES_PER_GENERATION = 2**18
_NODES_AFTER_VIEW_WRITE = 2  # an in-place operator on a view gets CopySlices and AsStrided once it has run


class Compiled(enum.IntFlag):
    """What is known of the compiled code that a module call has run itself."""

    NONE = 0
    ENTERED = enum.auto()
    WITH_MODULES = enum.auto()  # a graph without taps, into which modules were inlined
    TAPPED = enum.auto()  # a graph of our backend, which has fed this capture


@with_shared_slots
class Frame:
    """One call of a module, whether or not it gets a record."""

    __slots__ = (
        "backward_id",
        "call",
        "compiled",
        "flags",
        "id",
        "module",
        "module_path",
        "mutes",
        "outer",
        "path",
        "recomputed",
        "root",
        "source",
        "step",
        "writes",
    )

    def __init__(self, path: str, outer: Frame | None, call: int, root: int | None, step: int) -> None:
        self.path = path
        self.module_path = path  # for a stage, that of the module around it
        self.outer = outer
        self.call = call
        self.root = root
        self.step = step
        self.module: nn.Module | None = None  # only while the call is open
        self.source: Source | None = None
        self.id: int | None = None  # of its record
        self.backward_id: tuple[int, int] | None = None  # a backward pass, and the id of its record in that pass
        self.recomputed = False
        self.compiled = Compiled.NONE
        self.mutes: bool = outer is not None and outer.mutes  # nothing inside it is recorded
        self.flags: tuple[str, ...] = ()  # for its operators, which cannot see autocast themselves
        self.writes: dict[str, tuple[Known | None, Known]] | None = (
            None  # of compiled graphs: before and after, by path
        )

    def add_writes(self, call: Call) -> None:
        """Complete its forward record with what compiled graphs have changed in place."""
        writes, self.writes = self.writes, None
        for path, (before, after) in writes.items() if writes else ():
            if not any(path == other or known is after for other, known, _, _ in call.outputs):
                call.outputs.append((path, after, after.role, True))
            call.inputs = [(p, known, role, w or p == path or known is before) for p, known, role, w in call.inputs]

    def nearest_recorded(self) -> Frame | None:
        frame: Frame | None = self
        while frame is not None and frame.id is None:
            frame = frame.outer
        return frame


class Origin(NamedTuple):
    """The forward call behind an autograd node."""

    frame: Frame | None
    id: int | None
    source: Source | None
    root: int | None


@with_shared_slots
class ThreadState:
    __slots__ = (
        "__weakref__", "_older_origins", "_origins", "_step", "backward_depth", "called_model", "frame", "graph_depth",
        "has_mode", "in_kernel", "in_operator", "in_skipped_root", "inside_root", "keeps_mode", "last_frames",
        "next_node", "number", "root", "stages", "updating", "view_write",
    )  # fmt: skip

    def __init__(self, number: int) -> None:
        self.number = number
        self.frame: Frame | None = None
        self.stages: list[Edges] = []  # those that are open
        self.in_kernel = False  # its stages stand for the operators of its launch
        self.in_operator = False  # inside the Python kernel of a custom operator
        self.inside_root = False
        self.in_skipped_root = False  # that root call is left out, by `skip_inside`
        self.root: int | None = None  # the index of the root call that it is inside
        self.graph_depth = 0  # how many compiled graphs it is inside
        self.last_frames: dict[str, Frame] = {}  # of each module, for the accumulation of its parameters' gradients
        self.updating = False  # inside `optimizer.step`
        self.called_model = False  # since that began, as its closure does
        self.has_mode = False
        self.keeps_mode = False  # the dispatch mode stays also between root calls
        self.backward_depth = 0
        self.view_write: Origin | None = None
        self.next_node = internals.next_node_number()  # each thread numbers its nodes from 0
        self._step: int | None = None
        self._origins: dict[int, Origin] = {}
        self._older_origins: dict[int, Origin] = {}

    @property
    def in_optimizer(self) -> bool:
        return self.updating and not (self.called_model and torch.is_grad_enabled())

    @property
    def is_mid_call(self) -> bool:
        """Whether it is inside a root call, a compiled graph, a backward pass or an update."""
        return bool(self.inside_root or self.graph_depth or self.backward_depth or self.updating)

    def enter_step(self, step: int) -> None:
        """Each thread does so itself: other threads may end many steps between its forward and its backward pass."""
        if step != self._step:
            self._step, self.last_frames = step, {}
            self._age_origins()

    def note_compiled(self, what: Compiled) -> None:
        """Mark the innermost open module call. A stage has no module."""
        frame = self.frame
        while frame is not None and frame.module is None:
            frame = frame.outer
        if frame is not None:
            frame.compiled |= what

    def skip_new_nodes(self) -> None:
        self.next_node, self.view_write = internals.next_node_number(), None

    def claim_new_nodes(self, frame: Frame | None, id: int | None, source: Source | None, root: int | None) -> None:
        """Autograd makes a node before its operator reaches us, and a custom Function's before its first operator."""
        origin = Origin(frame, id, source, root)
        first, self.next_node = self.next_node, internals.next_node_number()
        for number in range(max(first, self.next_node - _NODES_PER_GENERATION), self.next_node):
            late = self.view_write is not None and number < first + _NODES_AFTER_VIEW_WRITE
            self._origins[number] = self.view_write if late and self.view_write else origin
        self.view_write = None
        if len(self._origins) > _NODES_PER_GENERATION:
            self._age_origins()

    def claim_nodes_for(self, frame: Frame | None) -> None:
        """Nodes that no operator has claimed belong to the module itself: a custom Function may run none."""
        if internals.next_node_number() != self.next_node:
            self.claim_new_nodes(frame, *((frame.id, frame.source, frame.root) if frame else (None, None, None)))

    def _age_origins(self) -> None:
        """One older generation is kept, for a backward pass that runs a step after its forward pass."""
        self._older_origins, self._origins = self._origins, {}

    def origin_of(self, number: int) -> Origin | None:
        return self._origins.get(number) or self._older_origins.get(number)


share(blank_frame=Frame("", None, 0, None, 0))
