"""The memory of a watched tensor. It is held weakly, and a view that is gone still stands for its part."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from npu_probe.errors import ConfigError
from npu_probe.recording.shims import internals
from npu_probe.recording.values.memory import Geometry, byte_range, geometry_of
from npu_probe.recording.values.readable import has_storage, is_ordinary, make_readable
from npu_probe.storage.geometry import is_dense


class Window(NamedTuple):
    """Bytes, counted from the start of a watched storage."""

    start: int
    end: int
    geometry: Geometry

    def within(self, mask: torch.Tensor, origin: int) -> torch.Tensor:
        """Its part of a mask that has an entry for each byte from `origin` on."""
        _, shape, stride, dtype = self.geometry
        strides = [each * dtype.itemsize for each in stride]
        return mask.as_strided((*shape, dtype.itemsize), (*strides, 1), self.start - origin)


class Region:
    """Call its methods under `unobserved`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        readable = make_readable(tensor.conj() if tensor.is_conj() else tensor)
        if readable.tensor is None or readable.temporary or not has_storage(readable.tensor):
            raise ConfigError(
                f"Cannot watch this tensor: {readable.reason or 'it is lazily negated'}. Give a dense one."
            )
        tensor = readable.tensor
        self.geometry, self._device = geometry_of(tensor), tensor.device
        self._storage = weakref.ref(tensor.untyped_storage())
        # Only a subclass itself knows how to read its memory. torch refuses to swap a tensor that has a weak reference.
        self._subclass = None if is_ordinary(tensor) else weakref.ref(tensor)

    @property
    def is_freed(self) -> bool:
        return (self._subclass or self._storage)() is None

    def tensor(self) -> torch.Tensor | None:
        """None while its storage is shrunk, as FSDP does between uses."""
        storage, (offset, shape, stride, dtype) = self._storage(), self.geometry
        if storage is None or (0 not in shape and byte_range(self.geometry)[1] > storage.nbytes()):
            return None
        if self._subclass is not None:
            return self._subclass()
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, offset, shape, stride)

    def overlaps(self, tensors: Sequence[torch.Tensor]) -> list[Window]:
        """Two storages can share memory, as those of `from_numpy` do."""
        storage, (start, end), found = self._storage(), byte_range(self.geometry), []
        for tensor in tensors:
            if storage is None or not has_storage(tensor) or tensor.device != self._device or not tensor.numel():
                continue
            other = tensor.untyped_storage()
            if other is storage or self._subclass is None:
                shift = 0 if other is storage else other.data_ptr() - storage.data_ptr()
                first, last = (each + shift for each in byte_range(geometry_of(tensor)))
                found += [Window(first, last, geometry_of(tensor))] * (first < end and start < last)
        return found

    def outside(self, windows: Sequence[Window]) -> torch.Tensor | None:
        """A copy of the watched bytes that lie in none of the windows, or None if there are none."""
        own, tensor = Window(*byte_range(self.geometry), self.geometry), self.tensor()
        for each in windows:
            if each == own or (each.start <= own.start and own.end <= each.end and is_dense(*each.geometry[1:3])):
                return None
        if tensor is None:
            return None
        origin = min(each.start for each in (own, *windows))
        mask = torch.ones(max(each.end for each in (own, *windows)) - origin, dtype=torch.bool, device="cpu")
        for each in windows:
            each.within(mask, origin).fill_(False)
        kept = own.within(mask, origin)
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        return copy.view(-1).view(torch.uint8).view(kept.shape).mul_(kept)


def region_of(tensor: object) -> Region:
    if not isinstance(tensor, torch.Tensor):
        raise ConfigError(f"Cannot watch this {type(tensor).__name__}. Call watch(tensor, name).")
    with internals.unobserved():
        return Region(tensor)
