"""Replaces an attribute in a way that can be undone."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


def patch(owner: object, attribute: str, replacement: object) -> Callable[[], None]:
    """Returns the undo. If someone has patched over us since, theirs stays, so ours must be harmless once closed."""
    original: Any = vars(owner).get(attribute, _ABSENT)
    setattr(owner, attribute, replacement)

    def undo() -> None:
        if vars(owner).get(attribute) is not replacement:
            return
        if original is _ABSENT:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, original)

    return undo


def shared(install: Callable[[contextlib.ExitStack], None]) -> Callable[[], Callable[[], None]]:
    """For patches that several probes want. Each call returns an undo, and the last undo removes the patch."""
    holders: set[object] = set()
    undo = contextlib.ExitStack()

    @functools.wraps(install)
    def hold() -> Callable[[], None]:
        holder = object()
        if not holders:
            install(undo)
        holders.add(holder)

        def release() -> None:
            holders.discard(holder)
            if not holders:
                undo.close()

        return release

    return hold
