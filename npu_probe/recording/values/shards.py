"""Says which part of a larger tensor a DTensor holds on this rank. It never communicates."""

import math
import weakref
from typing import Any

from npu_probe.recording.shims import distributed
from npu_probe.storage.format import Shard

_MOST_REMEMBERED = 4096
_Layout = tuple[tuple[int, ...], tuple[Any, ...]]  # global shape and placements
_by_mesh: weakref.WeakKeyDictionary[Any, dict[_Layout, Shard | None]] = weakref.WeakKeyDictionary()


def shard_of(dtensor: Any) -> Shard | None:
    """None if the part is no box, or this rank is not in the mesh. Call under `unobserved`."""
    known = _by_mesh.setdefault(dtensor.device_mesh, {})
    layout = tuple(dtensor.shape), tuple(dtensor.placements)
    if layout not in known:
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        known[layout] = _locate(dtensor.device_mesh, *layout)
    return known[layout]


def _locate(mesh: Any, shape: tuple[int, ...], placements: tuple[Any, ...]) -> Shard | None:
    if mesh.get_coordinate() is None or not _is_box(mesh, placements):
        return None
    ranks = tuple(mesh.mesh.flatten().tolist())
    is_cut = any(hasattr(placement, "dim") for placement in placements)
    offsets = distributed.box_of(shape, mesh, placements)[1] if is_cut else ()
    if any(placement.is_partial() for placement in placements):
        return Shard("partial", shape, offsets, ranks)
    return Shard("box" if is_cut else "replicated", shape, offsets, ranks)


def _is_box(mesh: Any, placements: tuple[Any, ...]) -> bool:
    """A strided shard is one piece only if later mesh dimensions undo its stride, as in FSDP over tensor parallel."""
    for index, placement in enumerate(placements):
        later = (n for n in range(index + 1, len(placements)) if getattr(placements[n], "dim", None) == placement.dim)
        if getattr(placement, "split_factor", 1) != 1 and placement.split_factor != math.prod(map(mesh.size, later)):
            return False
    return True
