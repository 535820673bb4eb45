"""What `task="tokens"` adds at the edges of modules: integers and vectors whole, and a sketch of each other row."""

import torch

from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors
from npu_probe.recording.values.memory import Known
from npu_probe.recording.values.readable import is_ordinary, make_readable
from npu_probe.recording.values.tracking import Values
from npu_probe.storage.format import Port
from npu_probe.summary import constants, native, row_sketches, rows
from npu_probe.summary.layout import has_host_memory
from npu_probe.summary.transfer import Snapshot, snapshot

_ID_DTYPES = torch.int64, torch.int32
_MOST_SAVED_DIMENSIONS = 3  # an attention mask has four, and grows with the square of the tokens


def add_rows(values: Values, tensors: Tensors, ports: list[Port[Known]], choice: Choice) -> None:
    """For the tensors that a module call has just read as these ports."""
    for (_, tensor), (_, known, role, _) in zip(tensors, ports, strict=False):
        add_rows_of(values, tensor, known, role, choice)


def add_rows_of(values: Values, tensor: torch.Tensor, known: Known, role: str, choice: Choice) -> None:
    meter = values.meter
    if known.saved or known.id in meter.sketched or not (known.measured or known.borrows):
        return
    if not tensor.is_floating_point() or tensor.dim() == 1:
        if tensor.dim() <= _MOST_SAVED_DIMENSIONS and not tensor.is_complex():
            values.read(tensor, role, choice._replace(save=True))  # the reader merges the two values
    elif tensor.dim() > 1 and (whole := _whole(tensor)) is not None and (sketches := _sketches(whole)) is not None:
        meter.sketched.add(known.id)
        meter.put_beside(known, rows.sketched_shape(whole.shape), sketches)


def _whole(tensor: torch.Tensor) -> torch.Tensor | None:
    """As it can be read. None for a shard, and for a tensor with no elements."""
    if is_ordinary(tensor):
        return tensor if tensor.numel() else None
    with internals.unobserved():
        found = make_readable(tensor)
    is_whole = (found.shard is None or found.shard.kind == "replicated") and not found.unwaited
    return (
        found.tensor
        if is_whole and found.tensor is not None and found.tensor.shape == tensor.shape and tensor.numel()
        else None
    )


def _sketches(tensor: torch.Tensor) -> Snapshot | None:
    if has_host_memory(tensor) and (data := native.sketch_rows(tensor)) is not None:
        return Snapshot(data)
    with internals.unobserved():
        return row_sketches.enqueue_rows(tensor) if constants.is_ready(tensor.device) else None


def add_logits(values: Values, given: Tensors, results: Tensors, ports: list[Port[Known]]) -> None:
    """For a root call. Its logits are the result of that name, or else the first that has rows."""
    sketched = [
        (p, t, port[1]) for (p, t), port in zip(results, ports, strict=False) if port[1].id in values.meter.sketched
    ]
    for _, tensor, known in sorted(sketched, key=lambda each: not each[0].endswith(".logits"))[:1]:
        integers = sorted(
            (each for each in given if each[1].dtype in _ID_DTYPES), key=lambda each: "input" not in each[0]
        )
        if tensor.dim() < 4 and (logits := _whole(tensor)) is not None:
            with internals.unobserved():
                kept = row_sketches.best_logits(logits, _whole(integers[0][1]) if integers else None)
                values.meter.put_beside(known, tuple(kept.shape), snapshot(kept), is_logits=True)
