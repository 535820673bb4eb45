"""Reads the tensors in a .pt file, and nothing else from it."""

import functools
import zipfile
from pathlib import Path

import torch

from npu_probe.interop.calls import Stored, broken
from npu_probe.storage.tensors import Bytes

_MOST_EXPANSION = 2**32  # bytes of an expanded view, whose file is tiny


def describe_pt(path: Path) -> list[Stored]:
    """The file holds a tensor or a list of them."""
    return [
        Stored(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), functools.partial(_read, path, index))
        for index, tensor in enumerate(_load(path))
    ]


def _load(path: Path) -> list[torch.Tensor]:
    try:
        size = path.stat().st_size
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > size:
                raise ValueError("it announces more bytes than it has")
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise broken(path, error) from None
    except Exception:  # torch's own message advises turning weights_only off
        raise broken(path, "it is damaged, or holds objects that are not safe to load") from None
    tensors = list(loaded) if isinstance(loaded, list | tuple) else [loaded]
    if not all(isinstance(each, torch.Tensor) and each.layout == torch.strided for each in tensors):
        raise broken(path, "it holds something other than dense tensors")
    if any(each.is_meta or each.is_quantized or each.nbytes > size + _MOST_EXPANSION for each in tensors):
        raise broken(path, "it does not hold the elements of its tensors")
    return tensors


def _read(path: Path, index: int) -> Bytes:
    tensor = _load(path)[index].detach()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return copy.view(-1).view(torch.uint8).numpy()
