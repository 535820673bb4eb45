"""Takes out what targeted probes record and healthy runs need not agree in: watches, and a kernel's scratch space."""

from dataclasses import replace

from npu_probe.analysis.align.view import View
from npu_probe.analysis.calls import is_described, is_stage
from npu_probe.storage import format as fmt

_WATCH_NOTE = "Of the watched tensors, only undeclared writes were compared."


def without_watches(view: View) -> View:
    """Healthy runs write in different pieces, so only stray writes are judged."""
    watches = [record for record in view.records if fmt.WATCH in record.line.flags]
    if not watches:
        return view
    others = [record for record in view.records if fmt.WATCH not in record.line.flags]
    return replace(view, records=others, set_aside=view.set_aside + watches).noting(_WATCH_NOTE)


def without_boundaries(view: View) -> View:
    """A kernel's arguments that no stage uses may be scratch space."""
    if not any(map(is_described, view.records)):
        return view
    view = view.copied()
    for kernel in [record for record in view.records if is_described(record) and not is_stage(record)]:
        if any(value.path.startswith(fmt.BOUNDARY) for value in kernel.inputs):
            view = view.noting(f"The arguments of {kernel.module} that no stage uses were not judged.")
        kernel.inputs, kernel.outputs = (
            [value for value in side if not value.path.startswith((fmt.BOUNDARY, fmt.AFTER_LAUNCH))]
            for side in (kernel.inputs, kernel.outputs)
        )
    return view
