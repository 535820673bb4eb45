"""msprobe's SingleSave. It writes msprobe's own layout, so either tool's comparator reads it."""

from __future__ import annotations

import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from npu_probe.config.values import folder
from npu_probe.errors import ConfigError, DumpError, ProbeError, warn
from npu_probe.interop.single_files import Slot
from npu_probe.recording.identity import identify
from npu_probe.recording.shims import internals
from npu_probe.recording.values.readable import make_readable

Array = np.ndarray[Any, Any]
_LONGEST_NAME = 240


class _OnClassToo:
    """Called on the class, the method belongs to the latest instance."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method, self.__doc__ = method, method.__doc__

    def __get__(self, instance: SingleSave | None, owner: type[SingleSave]) -> Callable[..., None]:
        return functools.partial(self._call, instance)

    def _call(self, instance: SingleSave | None, /, *args: Any, **kwargs: Any) -> None:
        if (saver := instance or SingleSave._latest) is None:
            raise ProbeError("There is no SingleSave yet. Create one first, with the folder to write to.")
        self._method(saver, *args, **kwargs)


class SingleSave:
    """Saves tensors by tag, step, rank and micro step. A second one for the same folder is the first again."""

    _latest: ClassVar[SingleSave | None] = None
    _root: Path
    _step: int
    _repeats: Counter[str]
    _ranks: set[int]

    def __new__(cls, dump_path: str | os.PathLike[str] | None = None, fmk: str = "pytorch") -> SingleSave:
        if fmk != "pytorch":
            raise ConfigError(f"`fmk` cannot be {fmk!r}. Only 'pytorch' is supported.")
        try:
            root = cls._latest._root if dump_path is None and cls._latest else folder(dump_path)
        except ValueError as error:
            raise ConfigError(f"`dump_path` cannot be {dump_path!r}. {error}") from None
        if cls._latest is None or cls._latest._root != root:
            new = cls._latest = super().__new__(cls)
            new._root, new._step, new._repeats, new._ranks = root, 0, Counter(), set()
        return cls._latest

    @_OnClassToo
    def save(self, data: Mapping[str, Any]) -> None:
        """Each repeat of a tag within a step is its next micro step."""
        for tag, value in _entries(data):
            self._write(tag, value, self._repeats[tag])
            self._repeats[tag] += 1

    @_OnClassToo
    def save_ex(self, data: Mapping[str, Any], micro_batch: int | None = None) -> None:
        """With the micro step given, or none."""
        if micro_batch is not None and (type(micro_batch) is not int or micro_batch < 0):
            raise ConfigError(f"`micro_batch` cannot be {micro_batch!r}. Give an integer from 0 up, or None.")
        for tag, value in _entries(data):
            self._write(tag, value, micro_batch)

    @_OnClassToo
    def step(self) -> None:
        self._step += 1
        self._repeats.clear()

    @_OnClassToo
    def save_config(self, data: Mapping[str, Any]) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        draft = self._root / f".configurations.{os.getpid()}"  # every rank may write it
        draft.write_text(json.dumps(data, indent=4, default=str))
        draft.replace(self._root / "configurations.json")

    def _write(self, tag: str, value: object, micro_step: int | None) -> None:
        slot = Slot(tag, self._step, self._claim_rank(), micro_step, None)
        while slot.path(self._root, ".json").exists():
            slot = slot._replace(micro_step=0 if slot.micro_step is None else slot.micro_step + 1)
        if slot.micro_step != micro_step:
            warn(f"{tag!r} has been saved under this step and micro step, so it goes to the next free micro step.")
        members = list(_members(value, None))
        arrays = {slot._replace(key=key): _as_array(tag, member) for key, member in members}
        if len(arrays) < len(members):
            raise ConfigError(f"Two keys under {tag!r} give the same file name. Rename one.")
        if any(
            each.key == "" or len(os.fsencode(each.path(self._root, "").name)) > _LONGEST_NAME
            for each in (slot, *arrays)
        ):
            raise ConfigError(
                f"The tag {tag[:40]!r} and its keys make no file name. Use short ones that are not empty."
            )
        described = {each.key: None if array is None else _statistics(array) for each, array in arrays.items()}
        is_flat_list = isinstance(value, list | tuple) and all(str(key).isdecimal() for key in described)
        nest = list(described.values()) if is_flat_list else described.get(None, described)
        try:
            slot.path(self._root, "").parent.mkdir(parents=True, exist_ok=True)
            for each, array in arrays.items():
                if array is not None:
                    np.save(each.path(self._root, ".npy"), array, allow_pickle=False)
            slot.path(self._root, ".json").write_text(json.dumps({"data": nest}, indent=4))
        except OSError as error:
            warn(f"{tag!r} was not saved in {self._root}: {error.strerror}. The run goes on.")

    def _claim_rank(self) -> int:
        """The rank may be known only after the constructor has run."""
        rank = identify().rank or 0
        if rank not in self._ranks and any(self._root.glob(f"data/*/step*/rank{rank}")):
            raise DumpError(
                f"{self._root} holds values of rank {rank} from an earlier run. Remove it, or give another."
            )
        self._ranks.add(rank)
        return rank


def _entries(data: object) -> list[tuple[str, object]]:
    if not isinstance(data, Mapping) or not all(isinstance(tag, str) and tag for tag in data):
        raise ConfigError('Give a dict from tags to values, such as {"logits": logits}.')
    return list(data.items())


def _members(value: object, key: str | None) -> Iterator[tuple[str | None, object]]:
    if not isinstance(value, Mapping | list | tuple):
        yield key, value
        return
    for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _members(member, str(name) if key is None else f"{key}.{name}")


def _as_array(tag: str, value: object) -> Array | None:
    if isinstance(value, torch.Tensor):
        with internals.unobserved():
            if (tensor := make_readable(value).tensor) is not None:
                is_known = not tensor.is_floating_point() or tensor.dtype in (torch.half, torch.float, torch.double)
                return (tensor if is_known else tensor.float()).detach().cpu().numpy()
    elif isinstance(value, np.ndarray | np.generic | bool | int | float) and np.asarray(value).dtype.kind in "biufc":
        return np.asarray(value)
    if value is not None:
        warn(f"A {type(value).__name__} under {tag!r} is not saved. Give tensors, arrays, numbers or nests of them.")
    return None


def _statistics(array: Array) -> dict[str, Any]:
    numbers = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)
    measures = {"max": np.max, "min": np.min, "mean": np.mean, "norm": np.linalg.norm}
    with np.errstate(all="ignore"):
        found = {name: float(measure(numbers.ravel())) if array.size else None for name, measure in measures.items()}  # type: ignore[operator]
    return {**found, "shape": list(array.shape)}
