"""Carries out `on_nonfinite`."""

import math

from npu_probe.errors import NonFiniteError, warn
from npu_probe.recording.memory import Known
from npu_probe.recording.sources import Source
from npu_probe.storage import format as fmt
from npu_probe.storage.format import CallLine, Port
from npu_probe.storage.writer import Writer


def _counts(ports: list[Port[Known]]) -> tuple[int, int]:
    summaries = [known.line.summary or (known.base and known.base.line.summary) for _, known, _, _ in ports]
    return sum(s.nan_count or 0 for s in summaries if s), sum(s.inf_count or 0 for s in summaries if s)


def _made(call: CallLine[Known]) -> str | None:
    """What the call made that it was not given. An infinity among the arguments is intended, as in a mask."""
    if any(known.line.status in (fmt.UNINITIALISED, fmt.UNVERIFIED) for _, known, _, _ in call.inputs):
        return None
    (nans_in, infs_in), (nans_out, infs_out) = _counts(call.inputs), _counts(call.outputs)
    if nans_out and not nans_in:
        return f"{nans_out} NaN"
    arguments = map(fmt.decode_argument, call.arguments.values())
    if infs_out and not (infs_in or nans_in or any(isinstance(a, float) and math.isinf(a) for a in arguments)):
        return f"{infs_out} Inf"
    return None


class NonFiniteGuard:
    """Reports the first call that makes a NaN or an infinity."""

    def __init__(self, action: str, writer: Writer) -> None:
        self._raises = action == "raise"
        self._writer = writer
        self._reported = False

    def check(self, call: CallLine[Known], source: Source | None, step: int) -> None:
        if self._reported:
            return
        pending = any(known.measured and known.line.summary is None for _, known, _, _ in call.inputs + call.outputs)
        if pending and not self._raises:
            self._writer.put(lambda: self._report(call, source, step))  # a warning need not wait for the device
            return
        if pending:
            self._writer.flush()
        self._report(call, source, step)

    def _report(self, call: CallLine[Known], source: Source | None, step: int) -> None:
        made = None if self._reported else _made(call)
        if made is None:
            return
        self._reported = True
        where = f" at {source.line.file}:{source.line.line}" if source else ""
        module = call.module or "the root module"
        message = f"{call.op} in {module} made {made} ({call.phase}, step {step}){where}."
        self._writer.note(message)
        if self._raises:
            raise NonFiniteError(f"{message} The dump is in {self._writer.folder.parent}.")
        warn(message)
