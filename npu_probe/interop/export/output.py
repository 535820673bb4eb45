"""The folder that an export fills, and its manifest."""

import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from npu_probe.errors import DumpError
from npu_probe.storage.merging import Table
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value
from npu_probe.storage.tensors import Bytes

MANIFEST = "manifest.json"
Steps = Iterable[list[Record]]  # the chosen records of one step of one rank at a time; never an empty list
MetricSteps = Iterable[tuple[Table, list[int]]]  # a monitored run's steps, each with its chosen rows


class Use(NamedTuple):
    record: Record
    side: str  # "input" or "output"
    value: Value


class Tensor(NamedTuple):
    name: str  # safe as a file's name, and unique in its step
    data: Bytes
    uses: list[Use]

    @property
    def value(self) -> Value:
        return self.uses[0].value


def uses_in(records: list[Record]) -> Iterator[Use]:
    for record in records:
        yield from (Use(record, "input", value) for value in record.inputs)
        yield from (Use(record, "output", value) for value in record.outputs)


def safe_name(text: str, longest: int = 80) -> str:
    """One harmless part of a path. Different texts can give the same, so callers add a number."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[-longest:].strip(".") or "_"


class Names:
    """Safe names that differ from each other, also where a file system ignores case."""

    def __init__(self, *reserved: str) -> None:
        self._taken = {name.lower() for name in reserved}

    def new(self, text: str) -> str:
        stem = re.sub(r"(?i)^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))", "_", safe_name(text, 200))  # Windows keeps these
        candidates = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
        name = next(each for each in candidates if each.lower() not in self._taken)
        self._taken.add(name.lower())
        return name


def step_folder(record: Record) -> str:
    return f"rank{record.rank}/step{record.step}"


class Output:
    def __init__(self, run: Run, folder: Path) -> None:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise DumpError(f"{folder} exists and is not an empty folder. Nothing is overwritten: choose another.")
        self.run, self.folder = run, folder
        self.files = 0
        self.unsaved = 0  # values of which the dump has no tensor
        self.notes: dict[str, None] = {}
        self.problems: dict[str, None] = {}
        self._entries: list[dict[str, Any]] = []

    def create(self, name: str) -> IO[bytes]:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self.files += 1
        return path.open("xb")

    def link(self, name: str, existing: str) -> None:
        """A hard link, or a copy where the file system has none."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self.folder / existing, path)
            self.files += 1
        except OSError:
            with (self.folder / existing).open("rb") as source, self.create(name) as copy:
                shutil.copyfileobj(source, copy)

    def read(self, content: Content) -> Bytes | None:
        """None, and a remark, if the dump lacks its bytes."""
        try:
            data = content.raw()
        except DumpError as error:
            self.problems[str(error)] = None
            return None
        self.unsaved += data is None
        return data

    def write_json(self, name: str, content: object) -> None:
        with self.create(name) as file:
            file.write(msgspec.json.format(msgspec.json.encode(content), indent=1))

    def tensors(self, records: list[Record]) -> Iterator[Tensor]:
        """Each saved value once, however many records use it."""
        uses: dict[Content, list[Use]] = {}
        for use in uses_in(records):
            uses.setdefault(use.value.content, []).append(use)
        for number, (content, found) in enumerate(uses.items()):
            if (data := self.read(content)) is not None:
                first = found[0]
                yield Tensor(f"{number:05d}_{safe_name(f'{first.record.name}.{first.value.path}')}", data, found)

    def list_uses(self, uses: list[Use], file: str, stored_as: str, **more: str) -> None:
        dtype = uses[0].value.dtype
        if stored_as != dtype:
            how = "its raw bytes, flat" if stored_as == "uint8" else f"{stored_as}, with the same values"
            self.notes[f"This format has no {dtype}, so it is written as {how}."] = None
        for record, side, value in uses:
            place = {"rank": record.rank, "step": record.step, "record": record.name, "side": side, "path": value.path}
            kind = {"dtype": dtype, "stored_as": stored_as, "shape": value.shape}
            self._entries.append({"file": file, **more, **place, "module": record.module, "op": record.op, **kind})

    def write_manifest(self, **about: Any) -> None:
        manifest = {**about, "notes": [*self.notes], "problems": [*self.problems], "values": self._entries}
        self.write_json(MANIFEST, manifest)
