"""What is known about the error of a value, as it travels through the dataflow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from npu_probe.analysis.difference import Difference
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


class Flow(NamedTuple):
    error: float = 0.0  # relative: measured, or else estimated from the inputs
    noise: float = 0.0  # the part of it that is accounted for
    suspicion: Finding | None = None  # it counts if the error survives to a module's boundary
    flip: Finding | None = None  # a discrete choice upstream went the other way
    blamed: bool = False  # downstream of a culprit
    garbage: bool = False  # downstream of memory that may never have been written
    partner: Content | None = None  # the reference's value that it has been judged against
    measured: float = 0.0  # the error where it was last measured; infinite if more than gentle operators came since


CLEAN = Flow()


def join(flows: Iterable[Flow]) -> Flow:
    error = noise = measured = 0.0
    suspicion = flip = None
    blamed = garbage = False
    for flow in flows:
        error, noise = max(error, flow.error), max(noise, flow.noise)
        measured = max(measured, flow.measured)
        suspicion, flip = suspicion or flow.suspicion, flip or flow.flip
        blamed, garbage = blamed or flow.blamed, garbage or flow.garbage
    return Flow(error, noise, suspicion, flip, blamed, garbage, None, measured)
