"""Plain facts about records and their values, which several stages ask for."""

from typing import Any

from npu_probe.numerics.operators import (
    adds_scaled_self,
    allocates,
    base_name,
    only_moves,
    reads_only_shape,
    scales_loss,
)
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value

HOLDS_NO_DATA = (fmt.VIEW, fmt.UNINITIALISED, fmt.DESTINATION)  # statuses


def is_stage(record: Record) -> bool:
    return fmt.STAGE in record.line.flags


def is_described(record: Record) -> bool:
    """Whether it is a fused kernel that the user has described, or one of its stages."""
    return fmt.KERNEL in record.line.flags


def in_graph(record: Record) -> bool:
    """Whether it is from inside a compiled graph."""
    return fmt.GRAPH in record.line.flags


def is_transparent(record: Record) -> bool:
    """Whether it is an operator that computes nothing."""
    return record.line.kind == "op" and only_moves(record.line.op)


def is_view(record: Record) -> bool:
    """Whether it is an operator whose result lies in its input's memory."""
    return record.line.kind == "op" and bool(record.outputs) and record.outputs[0].content.base is not None


def keeps_loss_scale(record: Record) -> bool:
    """In a run with a loss scale: whether it is GradScaler's own operator, or its arithmetic on single numbers."""
    values = (*record.inputs, *record.outputs)
    return record.call is None and (scales_loss(record.op) or all(value.content.size == 1 for value in values))


def sums_gradients(record: Record) -> bool:
    """Autograd adds the gradients of a value as they come, so a cast on the way changes what each partial sum holds."""
    return record.line.phase == "backward" and base_name(record.line.op) == "add"


def is_update(record: Record) -> bool:
    """Whether it stands for a whole step of an optimizer."""
    return record.line.phase == "optimizer" and record.line.kind == "module"


def is_root(record: Record) -> bool:
    """Whether it is a call of a model itself, whose results are those of the run."""
    line = record.line
    return record.parent is None and line.kind == "module" and not (is_stage(record) or is_described(record))


def is_given(value: Value) -> bool:
    """Whether no recorded call made it or overwrote it."""
    return value.content.producer_name is None and value.content.replaces is None


def is_measured(value: Value) -> bool:
    summary = value.content.summary
    return summary.nan_count is not None or summary.fingerprint is not None


def inputs_read(record: Record) -> list[Value]:
    """Its inputs, without a `self` that gives only a shape and is often memory from `empty`."""
    op = record.line.op
    if reads_only_shape(op) or (record.line.arguments.get("beta") == 0 and adds_scaled_self(op)):
        return [value for value in record.inputs if value.path != "self"]
    return record.inputs


def gradient_owner(record: Record, value: Value) -> str | None:
    """The name of the parameter, in this run, if this result of a module's backward call is its gradient."""
    if value.written:
        return value.path.removesuffix(".grad") if value.path.endswith(".grad") else None
    for given in record.forward.inputs if record.forward is not None else ():
        if given.role == "parameter" and given.path == value.path:
            return given.content.line.name
    return None


def maker_of(content: Content) -> Record | None:
    """The last operator that computed it, or that allocated the memory which an unseen kernel filled."""
    while True:
        maker = content.producer or (content.replaces.producer if content.replaces else None)
        sources = [v.content for v in maker.inputs if v.status != fmt.DESTINATION] if maker else []
        if maker is None or not sources or not is_transparent(maker) or content.replaces or allocates(maker.op):
            return maker
        content = sources[0]


def is_filled_by_index(content: Content) -> bool:
    """Whether an indexed write has filled an unknown part of it, so that the rest may be as `empty` left it."""
    maker = (content.base or content).producer
    return maker is not None and maker.line.kind == "op" and not only_moves(maker.line.op)


def plain_results(record: Record) -> dict[str, Any]:
    """What a module returned, or the user saved, that is no tensor."""
    return record.arguments if record.kind == "value" else record.returned


def is_object(result: Any) -> bool:
    """Whether it is the `<ClassName>` that stands for an object which the recorder could not look into."""
    return isinstance(result, str) and result[:1] + result[-1:] == "<>" and result[1:-1].isidentifier()


def is_opaque(record: Record) -> bool:
    """Whether such an object is all that it gave."""
    return not record.outputs and any(map(is_object, plain_results(record).values()))


def place(record: Record) -> str:
    """The record's name, step and source line, for a message."""
    return f"{record.name} (step {record.step}{f', {record.source}' if record.source else ''})"
