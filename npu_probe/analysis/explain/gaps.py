"""Words for what could not be checked: what it is, where in the source, and the command to run next."""

import glob
from collections.abc import Iterator

from npu_probe.analysis.align.view import View
from npu_probe.analysis.calls import is_opaque, is_root, place
from npu_probe.analysis.judge.outcomes import Doubt, Finding
from npu_probe.analysis.pair.records import Pairing
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record

_REMEDIES = {
    Doubt.WIDE: "Compare in a wider dtype, or give a second healthy run as --noise.",
    Doubt.PADDING: "Record both runs with `npu-probe run --task tokens`, or pad on the right.",
    Doubt.REROUTED: "Compare in a wider dtype, in which the same experts are chosen.",
    Doubt.UNSEEN: "Record the next step too, which reads it.",
    Doubt.UNINITIALISED: "Allocate it with `zeros` instead of `empty`.",
    Doubt.UNREAD: "Record the next step too, which reads it.",
    Doubt.RANDOM: "Record the followed run with `--level mix` and eager attention, or turn that dropout off.",
    Doubt.UNDERFLOW: "Scale the loss, as GradScaler does, or compare in a wider dtype.",
    Doubt.ALL_FLIPPED: "Compare in a wider dtype, or with more tokens.",
}


def of_doubt(finding: Finding, target: View) -> str:
    assert finding.doubt is not None
    value, error = finding.value or finding.other, finding.distance.symmetric
    what = f"The gradient of {finding.parameter}" if finding.parameter else f"`{value.path}`" if value else "A value"
    start = (
        finding.detail.rstrip(".")
        if finding.doubt is Doubt.UNSEEN or not (finding.value and finding.other)
        else f"{what} differs" + f" by {error:.0%}" * (0.01 <= error < 100)
    )
    why = f"{start} in {place(finding.record)}, but {finding.doubt.value}."
    return f"{why} {_REMEDIES[finding.doubt]} To see it: {target.command_for(finding.record)}"


def of_call(record: Record, view: View, side: str, is_paired: bool) -> str:
    """Why a call was not checked, and what to do."""
    skipped = next((value for value in record.outputs if value.status == fmt.SKIPPED), None)
    if skipped is not None:
        why = f"Its result was not measured: {skipped.reason}."
        why += f" Capture with tensors={[glob.escape(record.module or record.op)]!r}." * ("max_tensor_bytes" in why)
    elif not is_paired:
        why = f"Only the {side} makes this call. Run the same code in both, or pair renamed modules with --map."
    elif record.kind != "op" and is_opaque(record):
        why = "It returns an object that cannot be looked into. Pass its tensors to `npu_probe.save`."
    else:
        why = "What it gives or writes was not measured in both runs. Record with level='mix', or `save` it."
    return f"The first is {place(record)}. {why} To see it: {view.command_for(record)}"


def unarrived(view: View) -> Iterator[str]:
    """Results of collectives that were promised and never measured."""
    for record in view.records:
        if record.line.collective is not None or record.line.kind == "module":
            for value in record.outputs:
                if value.content.line.status == fmt.DEFERRED and value.reason is not None:
                    yield (
                        f"The result of {place(record)} had not arrived on rank {record.rank}. "
                        f"Wait for it before the step ends. To see it: {view.command_for(record)}"
                    )


def of_other_data(pairing: Pairing, target: View) -> Iterator[str]:
    """Models that are given more data in one run. A mean may agree even so, and no edge before it can be compared."""
    for pair in pairing.pairs.values():
        if is_root(pair.target) and pair.target.line.phase == "forward":
            a, b = next(((a, b) for a, b in pair.inputs if a and b and a.role == "activation"), (None, None))
            if a and b and a.content.size != b.content.size:
                yield (
                    f"`{a.path}` of {place(pair.target)} has the shape {list(a.shape)} against {list(b.shape)}. "
                    f"Give both runs the same data. To see it: {target.command_for(pair.target)}"
                )
