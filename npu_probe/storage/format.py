"""The lines and files of a dump. docs/internals/format.md is the definition; a change here is a change there."""

import math
from typing import Any, Generic, TypeVar

import msgspec

from npu_probe.summary.model import Summary

FORMAT_NAME = "npu_probe"
FORMAT_VERSION = 1
MSPROBE = "msprobe dump"  # the `format` of a run that was read from one
HEADER_FILE = "run.json"
INDEX_FILE = "index.jsonl"
RECORD_KINDS = frozenset({"module", "op", "value", "metric"})

# Statuses of a value.
MEASURED = "measured"
VIEW = "view"
DEFERRED = "deferred"
DESTINATION = "destination"
UNINITIALISED = "uninitialised"
UNVERIFIED = "unverified"
SKIPPED = "skipped"
FUSED = "fused"
MISSING = "missing"

SKIPPED_STEP = "skipped"  # the flag of metrics from a step whose update the loss scaler refused
HISTOGRAM_BINS, HISTOGRAM_LIMIT = 64, 2.0  # equal bins from minus the limit to the limit
WATCH, STAGE, KERNEL = "watch", "stage", "kernel"  # flags
FOLLOWING = "following"  # the flag of a follower's marks, which are records with no values and one of these names:
FOLLOWS, DREW = "follows", "drew"  # the step follows the run `leader`; random numbers were drawn, and not followed
TOOK = "took"  # the leader is a port, and a call lists what it took
BOUNDARY = "boundary."  # with its position, the path of a kernel's argument that no stage uses
AFTER_LAUNCH = "after."  # with its name, the path of a kernel's input that was read again
WRITTEN_PART = "written"  # the path of the output that holds just the elements that an indexed write has written
UNDECLARED = "undeclared"  # the flag of an operator that changed an input which its schema does not say it writes
GRAD_SCALE = "grad_scale"  # the path of the optimizer's input by which its gradients are still too large
# What a watch found.
DECLARED_WRITE, UNDECLARED_WRITE = "declared write", "undeclared write"
BETWEEN_OPERATORS, NO_CHANGE = "change between operators", "no change"
GRAPH = "graph"  # the flag of records from inside a compiled graph
REGION = "compiled.region"  # the `op` of a record that stands for the operators between two taps


def segment_name(number: int) -> str:
    return f"records/{number:05d}.jsonl"


def attempt_name(number: int) -> str:
    return f"attempt{number}"


def tensor_file_name(number: int) -> str:
    return f"tensors/{number:05d}.safetensors"


def encode_float(number: float) -> float | dict[str, str]:
    """JSON has no NaN or infinity."""
    return number if math.isfinite(number) else {"float": repr(float(number))}


def decode_argument(argument: Any) -> Any:
    if isinstance(argument, list):
        return [decode_argument(item) for item in argument]
    return float(argument["float"]) if isinstance(argument, dict) and "float" in argument else argument


class Header(msgspec.Struct):
    format: str
    version: int
    summary_version: int
    run_id: str
    rank: int | None
    world_size: int
    config: dict[str, Any] = {}
    versions: dict[str, str] = {}
    device: str = ""
    flags: dict[str, Any] = {}
    started: str = ""
    launch_id: str = ""  # from the process group's store, where `run_id` is only what the launcher's variables give
    job_id: str = ""  # equal in all attempts of a job that torchrun restarts
    attempt: int = 0

    def is_same_run(self, other: "Header") -> bool:
        return self.run_id == other.run_id and len({self.launch_id, other.launch_id} - {""}) < 2


class Shard(msgspec.Struct, omit_defaults=True, frozen=True):
    """Which part of a larger tensor a value is."""

    kind: str  # "box", "flat", "replicated" or "partial"
    global_shape: tuple[int, ...]
    offsets: tuple[int, ...] = ()  # where the box starts in each dimension; for "flat", the first index
    ranks: tuple[int, ...] = ()  # the ranks that hold the parts


class Collective(msgspec.Struct, omit_defaults=True, frozen=True):
    group: str
    sequence: int
    ranks: tuple[int, ...] = ()


class Line(msgspec.Struct, tag_field="type", omit_defaults=True, gc=False):
    """One line of a JSONL file."""


class ValueLine(Line, tag="value"):
    id: int
    shape: tuple[int, ...]
    dtype: str
    device: str
    stride: tuple[int, ...] = ()
    offset: int = 0
    status: str = MEASURED
    producer: int | None = None
    summary: Summary | None = None
    base: int | None = None
    previous: int | None = None  # an earlier value of the same memory, which this one may equal
    tensor: tuple[int, str] | None = None  # file number and key
    name: str | None = None
    reason: str | None = None
    carried: bool = False  # written by the run in an earlier step
    shard: Shard | None = None
    rows_of: int | None = None  # no call has it: it holds the sketches of that value's rows
    logits_of: int | None = None  # likewise, the best of that value's logits


V = TypeVar("V")
Port = tuple[str, V, str, bool]  # argument path, value, role, whether the call wrote to it


class CallLine(Line, Generic[V], tag="call"):
    """On disk a value is its id. A recorder may put any object with an `id` in its place."""

    id: int
    kind: str
    phase: str
    module: str
    op: str
    inputs: list[Port[V]] = []
    outputs: list[Port[V]] = []
    arguments: dict[str, Any] = {}
    source: int | None = None
    parent: int | None = None
    call: int | None = None
    root: int | None = None
    thread: int = 0
    forward: int | None = None
    node: str | None = None
    flags: tuple[str, ...] = ()
    returned: dict[str, Any] = {}
    name: str | None = None
    stream: int | None = None
    collective: Collective | None = None
    keywords: tuple[str, ...] = ()
    uncut: dict[str, Any] = {}  # the whole of the lists that `arguments` has cut, where a replay needs them


class SourceLine(Line, tag="source"):
    id: int
    file: str
    line: int
    code: str = ""


class StepStart(Line, tag="step"):
    step: int


class StepEnd(Line, tag="end"):
    step: int


class StepEntry(Line, tag="step"):
    step: int
    segment: int
    offset: int


class FileEntry(Line, tag="file"):
    name: str
    size: int


# How a note ends that names a module with code that another backend has compiled.
ONLY_BOUNDARY = "so only its boundary has records"
NOT_EVEN_BOUNDARY = "and at this level not even its boundary has a record"
NO_FUSED_OPERATORS = "so fused operators have no records"


class Note(Line, tag="note"):
    message: str
    lost: bool = False  # records are missing because of this


class Alert(Line, tag="alert"):
    """What the monitor found wrong with a step."""

    kind: str  # "nonfinite", "spike" or "vanished"
    parameter: str  # or module, for an activation
    quantity: str
    step: int
    rank: int
    detail: str
    others: int = 0  # how many more parameters show it in that step
    inherited: bool = False  # it reached this rank from another

    def __str__(self) -> str:
        more = f" ({self.others:,} more follow)" if self.others else ""
        return f"step {self.step}, rank {self.rank}: {self.parameter}:{self.quantity} {self.detail}{more}"


class WatchEntry(Line, tag="watch"):
    """Tells in which step a watch has a record, so that nobody need read them all."""

    name: str
    change: str
    step: int


class Closed(Line, tag="closed"):
    pass


class Reopened(Line, tag="reopened"):
    """Takes back the `closed` before it."""
