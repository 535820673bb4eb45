"""What is known about the error of a value, as it travels through the dataflow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from npu_probe.analysis.distance import Difference
from npu_probe.storage.records import Content, Record, Value


@dataclass(eq=False)
class Finding:
    """A value that differs by more than can be explained."""

    record: Record  # where it showed
    value: Value
    reference: Value
    difference: Difference
    input_error: float
    at_input: bool = False
    cause: str | None = None  # if it is plain already
    detail: str | None = None  # if there is nothing to narrow down


class Flow(NamedTuple):
    error: float = 0.0  # relative: measured, or else estimated from the inputs
    noise: float = 0.0  # the part of it that is accounted for
    suspicion: Finding | None = None  # it counts if the error survives to a module's boundary
    flip: Finding | None = None  # a discrete choice upstream went the other way
    blamed: bool = False  # downstream of a culprit
    garbage: bool = False  # downstream of memory that may never have been written
    partner: Content | None = None  # the reference's value that it has been judged against
    measured: float = 0.0  # the noise where it was last measured, and not estimated
    rough: bool = False  # more than gentle operators have come since


CLEAN = Flow()


def join(flows: Iterable[Flow]) -> Flow:
    error = noise = measured = 0.0
    suspicion = flip = None
    blamed = garbage = rough = False
    for its_error, its_noise, its_suspicion, its_flip, its_blamed, its_garbage, _, its_measured, its_rough in flows:
        error = its_error if its_error > error else error  # several times faster than `max`
        noise = its_noise if its_noise > noise else noise
        measured = its_measured if its_measured > measured else measured
        suspicion, flip = suspicion or its_suspicion, flip or its_flip
        blamed, garbage, rough = blamed or its_blamed, garbage or its_garbage, rough or its_rough
    return Flow(error, noise, suspicion, flip, blamed, garbage, None, measured, rough)
