"""What `task="tokens"` adds at the edges of modules: integers whole, and a sketch of each row of real values."""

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
    if not tensor.is_floating_point():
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
        return snapshot(row_sketches.sketch_rows(tensor)) if constants.is_ready(tensor.device) else None


def add_logits(values: Values, given: Tensors, results: Tensors, ports: list[Port[Known]]) -> None:
    """For a call of the model itself. Its logits are the result of that name, or else its only one."""
    integers = sorted((each for each in given if each[1].dtype in _ID_DTYPES), key=lambda each: "input" not in each[0])
    ids = _whole(integers[0][1]) if integers else None
    for (path, tensor), (_, known, _, _) in zip(results, ports, strict=False):
        is_logits = (path.endswith(".logits") or len(results) == 1) and known.id in values.meter.sketched
        if is_logits and ids is not None and (logits := _whole(tensor)) is not None:
            with internals.unobserved():
                kept = row_sketches.best_logits(logits, ids.to(logits.device, non_blocking=True))
                values.meter.put_beside(known, tuple(kept.shape), snapshot(kept), is_logits=True)
