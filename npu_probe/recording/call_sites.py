"""Finds the user's source line behind a call."""

import contextlib
import itertools
import linecache
import os
import sys
from types import FrameType

import torch

from npu_probe.short_path import accelerated, with_shared_slots
from npu_probe.storage.format import SourceLine

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, _OUR_FOLDER, contextlib.__file__)
_DEMO_FOLDER = f"{_OUR_FOLDER}demo{os.sep}"
_LONGEST_CODE = 200


@with_shared_slots
class Source:
    """A source line, and the last step in which the dump has spelt it out."""

    __slots__ = ("line", "step")

    def __init__(self, line: SourceLine) -> None:
        self.line = line
        self.step = -1


def is_users_file(file: str) -> bool:
    if file.startswith(_DEMO_FOLDER):
        return True
    return not (file.startswith(_LIBRARY_FOLDERS) or f"{os.sep}torch_npu{os.sep}" in file or file.startswith("<frozen"))


@with_shared_slots
class CallSites:
    __slots__ = ("_files", "_ids")

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._files: dict[str, dict[int, Source] | None] = {}

    @accelerated
    def caller(self) -> Source | None:
        """The line of the innermost frame that is neither torch's nor ours. A thread of autograd's has none."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            file = frame.f_code.co_filename
            try:
                lines = self._files[file]
            except KeyError:
                lines = self._files[file] = {} if is_users_file(file) else None
            if lines is not None:
                return lines.get(number := frame.f_lineno) or self.at(file, number or 0)
            frame = frame.f_back
        return None

    def at(self, file: str, number: int) -> Source:
        lines = self._files.get(file)
        if lines is None:
            lines = self._files[file] = {}
        if number not in lines:
            code = linecache.getline(file, number).strip()[:_LONGEST_CODE]
            lines[number] = Source(SourceLine(next(self._ids), file, number, code))
        return lines[number]
