"""Replaces an attribute in a way that can be undone."""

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
