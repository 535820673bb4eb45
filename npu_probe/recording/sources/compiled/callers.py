"""Finds the module calls that are open around a compiled graph, from Python's stack.

Dynamo does not say which graphs belong to one call of a model. The frames of those calls do: each gets a mark
among its locals, which lives exactly as long as the call.
"""

import sys
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from npu_probe.recording.naming import innermost
from npu_probe.recording.shims import compiler

_MARKS = "__npu_probe_marks__"

Marks = dict[object, Any]


class Callers(NamedTuple):
    modules: list[tuple[nn.Module, Marks]]  # outermost first
    entry: Marks  # of the outermost compiled function
    variables: Mapping[str, Any]  # of the function that the graph is part of
    starts_forward: bool  # that function is the innermost module's forward, from its first line
    in_forward: bool  # the same, or resumed after a graph break


def _marks(frame: FrameType) -> Marks:
    marks: Marks = frame.f_locals.setdefault(_MARKS, {})
    return marks


def find_callers(code: CodeType) -> Callers:
    modules: list[tuple[nn.Module, Marks]] = []
    entry: Marks = {}
    own: FrameType | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is compiler.MODULE_CALL:
            module = innermost(frame.f_locals["self"])
            if modules and modules[0][0] is module:  # a wrapper and what it wraps are one call
                del modules[0]
            modules.insert(0, (module, _marks(frame)))
        elif compiler.is_compile_entry(frame.f_code):
            entry = _marks(frame)
        elif own is None and (frame.f_code.co_name, frame.f_code.co_filename) == (code.co_name, code.co_filename):
            own = frame
        frame = frame.f_back
    starts = own is not None and own.f_back is not None and own.f_back.f_code is compiler.MODULE_CALL
    return Callers(modules, entry, own.f_locals if own else {}, starts, starts or compiler.resumes_forward(code))
