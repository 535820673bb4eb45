"""Carries out `on_nonfinite`."""

from npu_probe.errors import NonFiniteError, warn
from npu_probe.numerics.nonfinite import cause_of, counts, is_intended, report_lines, written_unseen
from npu_probe.recording.call_sites import Source
from npu_probe.recording.values.memory import Known
from npu_probe.storage import format as fmt
from npu_probe.storage.format import CallLine
from npu_probe.storage.writer import Writer
from npu_probe.summary.model import Summary

_NOT_MEASURED = Summary()


def _summary(known: Known) -> Summary:
    return known.line.summary or (known.base and known.base.line.summary) or _NOT_MEASURED


class NonFiniteGuard:
    """Reports the first call that makes a NaN or an infinity. It cannot know whether a later call would discard it."""

    def __init__(self, action: str, writer: Writer) -> None:
        self._raises = action == "raise"
        self._writer = writer
        self._reported = False
        self._is_behind = False  # the writer's thread has calls to check that would raise
        self._error: NonFiniteError | None = None
        self._nan_asked_for = False  # from then on, a NaN among the inputs is no news

    def check(self, call: CallLine[Known], source: Source | None, step: int) -> None:
        if self._is_behind:
            self.catch_up()
        if self._reported:
            return
        pending = any(known.measured and known.line.summary is None for _, known, _, _ in call.inputs + call.outputs)
        # A warning need not wait for the device, and an error must not while a graph may be waiting for this thread.
        if (pending or self._is_behind) and not (self._raises and self._writer.replays.have_ended()):
            self._is_behind = self._raises
            self._writer.put(lambda: self._report(call, source, step))
            return
        if pending:
            self._writer.flush()
        self._report(call, source, step)
        self.raise_found()

    def catch_up(self, replays_are_released: bool = False) -> None:
        """Raises what could not be raised at its call, if it is safe to wait for the device now."""
        if self._is_behind and self._writer.replays.have_ended(replays_are_released):
            self._is_behind = False
            self._writer.flush()
            self.raise_found()

    def raise_found(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _detail(self, call: CallLine[Known]) -> str | None:
        made = [k for _, k, _, _ in call.outputs if (s := k.line.summary) is not None and (s.nan_count or s.inf_count)]
        made = [known for known in made if known.line.status != fmt.UNINITIALISED]  # no call made leftovers
        if not made:
            return None
        if any(known.line.status in (fmt.UNINITIALISED, fmt.UNVERIFIED) for _, known, _, _ in call.inputs):
            self._nan_asked_for = True
            return None
        inputs = [_summary(known) for _, known, _, _ in call.inputs]
        arguments = [fmt.decode_argument(argument) for argument in call.arguments.values()]
        results = [_summary(known) for known in made]
        if fmt.WATCH in call.flags and call.arguments["change"] == fmt.BETWEEN_OPERATORS:
            return written_unseen(call.name, results[0])
        has_nan = any(result.nan_count for result in results)
        if all(is_intended(call.op, inputs, result, arguments) for result in results):
            self._nan_asked_for |= has_nan
            return None
        for (path, known, _, _), summary in zip(call.inputs, inputs, strict=True):
            if summary.nan_count:
                held = f"Its input {known.line.name or path} holds {counts([summary])} already."
                return None if self._nan_asked_for else held
        if not has_nan and any(summary.inf_count for summary in inputs):
            return None
        return cause_of(call.op, inputs, results, made[0].line.dtype, arguments)[1]

    def _report(self, call: CallLine[Known], source: Source | None, step: int) -> None:
        detail = None if self._reported else self._detail(call)
        if detail is None:
            return
        self._reported = True
        place, code = (f"{source.line.file}:{source.line.line}", source.line.code) if source else (None, "")
        when = f"{call.phase}, step {step}, rank {self._writer.folder.name.removeprefix('rank')}"
        message = "\n".join(report_lines(call.module, call.op, when, place, code, detail))
        self._writer.note(" ".join(message.split()))
        if self._raises:
            self._error = NonFiniteError(f"{message}\n  dump      {self._writer.folder.parent}")
        else:
            warn(message)
