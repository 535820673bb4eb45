"""Reads a model's checkpoint in safetensors files as values. They stay on disk until they are compared."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from npu_probe.errors import DumpError
from npu_probe.storage.format import ValueLine
from npu_probe.storage.geometry import row_major
from npu_probe.storage.records import Content
from npu_probe.storage.tensors import Bytes

_SUFFIX, _INDEX = ".safetensors", ".safetensors.index.json"
_PIPELINE = "model_index.json"  # diffusers keeps each model in a folder of its own
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_DTYPES = {"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {
    f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
}


def is_checkpoint(path: object) -> bool:
    """Whether it is meant as one. It may still be of a kind that cannot be read."""
    if not isinstance(path, str | os.PathLike):
        return False
    place = Path(os.path.expanduser(path))
    if not os.path.isdir(place):
        return place.name.lower().endswith((_SUFFIX, _INDEX, *_PICKLES))
    names = (each.name.lower() for each in place.glob("*"))
    return any(
        name.endswith((_SUFFIX, _INDEX)) or name == _PIPELINE or name.startswith("pytorch_model") for name in names
    )


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Content]:
    """Its tensors by name. Their summaries are empty."""
    place = Path(os.path.expanduser(path))
    folders = {"": place}
    if (place / _PIPELINE).is_file():
        folders |= {f"{each.name}.": each for each in sorted(place.iterdir()) if each.is_dir()}
    found: dict[str, Content] = {}
    homes: dict[str, Path] = {}
    for prefix, folder in folders.items():
        for file in _files(folder):
            for name, content in _File(file).tensors().items():
                if homes.setdefault(prefix + name, file) != file:
                    raise DumpError(f"Both {homes[prefix + name]} and {file} hold {name}. Give one of the files.")
                found[prefix + name] = content
    if not found:
        remedy = "Save it with `safetensors.torch.save_file`: files of `torch.save` can run code, and are not opened."
        raise DumpError(f"{place} holds no tensors in safetensors files. {remedy}")
    return found


def _files(place: Path) -> list[Path]:
    """An index names the shards. A folder may hold another copy of the model beside them."""
    members = sorted(each for each in place.iterdir() if not each.name.startswith(".")) if place.is_dir() else [place]
    indexes = [each for each in members if each.name.lower().endswith(_INDEX)]
    if len(indexes) > 1:
        raise DumpError(f"{place} holds several checkpoints. Give one of {', '.join(each.name for each in indexes)}.")
    if not indexes:
        return [each for each in members if each.name.lower().endswith(_SUFFIX)]
    try:
        names = sorted(set(json.loads(indexes[0].read_bytes())["weight_map"].values()))
        return [indexes[0].parent / name for name in names]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DumpError(f"Cannot read the index {indexes[0]} ({error!r}). Copy the checkpoint again.") from None


class _File:
    """The library checks it. It cannot give bfloat16 without torch, so the bytes are read here."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safetensors.safe_open(path, framework="np"), open(path, "rb") as file:
                size = int.from_bytes(file.read(8), "little")
                self._header: dict[str, Any] = json.loads(file.read(size))
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            remedy = "Copy it again; in a git repository, fetch it with `git lfs pull`."
            raise DumpError(f"The checkpoint {path} is missing or damaged ({error}). {remedy}") from None
        self._header.pop("__metadata__", None)
        self._start = 8 + size

    def tensors(self) -> dict[str, Content]:
        """A dtype that packs several numbers in a byte is given as its bytes."""
        found = {}
        for name, entry in self._header.items():
            first, end = entry["data_offsets"]
            shape = tuple(entry["shape"])
            if entry["dtype"] not in _DTYPES:
                width, rest = divmod(end - first, math.prod(shape[:-1]) or 1)
                shape = (end - first,) if rest else (*shape[:-1], width)
            dtype = _DTYPES.get(entry["dtype"], "uint8")
            found[name] = Content(ValueLine(0, shape, dtype, "cpu", row_major(shape), tensor=(0, name)), self)
        return found

    def read(self, number: int, key: str) -> Bytes:
        first, end = self._header[key]["data_offsets"]
        try:
            return np.fromfile(self._path, np.uint8, end - first, offset=self._start + first)
        except OSError as error:
            raise DumpError(f"Cannot read {self._path}: {error.strerror}. Copy the checkpoint again.") from None
