"""What checking one call found, and how a dump holds that. It needs no torch."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from npu_probe.errors import DumpError, ProbeError

EXPECTED = "float64 reference"  # the `op` of the record that holds what a failing call should have returned
_FLAG = "check:"


class Outcome(msgspec.Struct, omit_defaults=True, frozen=True):
    """What checking one call found. Errors are relative L2 errors of the failing result, or the most sensitive."""

    state: Literal["passed", "failed", "unchecked"]
    cause: str = ""
    detail: str = ""
    path: str = ""
    error: float | None = None  # None where it is unbounded
    allowed: float = 0.0
    sensitivity: float = 0.0  # relative change of the result for each relative change of the inputs
    worst: tuple[int, float] | None = None  # a wrong element's flat index, and how far off it may be
    dtype: str = ""  # the right one, if the result has another

    def as_flag(self) -> str:
        return _FLAG + msgspec.json.encode(self).decode()


def stored_outcome(flags: Iterable[str]) -> Outcome | None:
    for flag in flags:
        if flag.startswith(_FLAG):
            try:
                return msgspec.json.decode(flag.removeprefix(_FLAG), type=Outcome)
            except msgspec.DecodeError as error:
                raise DumpError(f"A check's result in the dump is damaged ({error}). Record it again.") from None
    return None


class UncheckedError(ProbeError):
    """A call cannot be judged."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.outcome = Outcome("unchecked", cause, detail)


def first_line(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text[:160]}"
