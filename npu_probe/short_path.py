"""Joins the recorder's Python to its optional short path in C, `recording/csrc/`.

The Python is the definition and handles every case. A function marked `@accelerated` has a twin in C that takes its
common case, on the same objects, and hands any other call to the Python function. So a change to such a function is a
change to its twin, and tests/recording/test_short_path.py holds the two to equal dumps.

Between two operators the model's own data empties the processor's caches. The interpreter then runs several times
slower than in a loop, in proportion to the code that it touches, which is why tuning the Python was not enough.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

try:
    import npu_probe._short_path as _short_path
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = os.environ.get("NPU_PROBE_NATIVE") != "0"

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def accelerated(function: F) -> F:
    """Put the C twin of the same name in front of a function or method. Only positional calls reach it."""
    return _short_path.accelerate(function.__name__, function) if AVAILABLE else function


def with_shared_slots(kind: C) -> C:
    """Let C read and write the class's slots, of which `short_path.h` lists those that it needs."""
    if AVAILABLE:
        _short_path.share_slots(kind.__name__, kind)
    return kind


def share(**objects: object) -> None:
    """Hand over what the twins of a module's functions refer to."""
    for name, each in objects.items() if AVAILABLE else ():
        _short_path.share(name, each)
