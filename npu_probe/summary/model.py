"""What is known about a tensor without keeping it. Needs no torch."""

import msgspec


class Summary(msgspec.Struct, omit_defaults=True, gc=False):
    """Every field is optional. `min`, `max`, `mean` and `norm` cover the finite elements."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float | None = None
    nan_count: int | None = None
    inf_count: int | None = None
    fingerprint: str | None = None
    sketch: bytes | None = None
    sketch_norm: float | None = None  # the norm of the elements that the sketch covers
    masked_count: int = 0  # finite elements left out of the sketch
    left_out: str | None = None  # hash of the positions of all elements left out of the sketch
    reason: str | None = None  # why a field is missing
