"""The folders of SingleSave, msprobe's or ours."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_probe.errors import DumpError
from npu_probe.interop import single_files
from npu_probe.interop.calls import Call, Remarks, lost
from npu_probe.interop.foreign import claim, make_run
from npu_probe.interop.npy_files import describe_npy
from npu_probe.interop.single_files import Slot
from npu_probe.storage.reader import Run

TITLE = "SingleSave folder"
PATTERN = single_files.PATTERN
_LIMITS = (
    "SingleSave keeps no modules or source lines, and stores bfloat16 as float32. The order of its values is that of "
    "the files' modification times, so copy the folder with `cp -p` or `rsync -t`.",
)


def open_dump(folder: Path, matches: list[re.Match[str]]) -> Run:
    files: dict[int, dict[int, dict[Slot, Path]]] = defaultdict(lambda: defaultdict(dict))
    places: dict[Any, str] = {}
    for match in matches:
        claim(places, slot := Slot.of(match), match.string)
        files[slot.rank][slot.step][slot] = Path(match.string)
    return make_run(folder, TITLE, files, _describe, _LIMITS)


def _describe(files: dict[Slot, Path], remarks: Remarks) -> Iterator[Call]:
    """Micro steps become the repeats of a name, as `save` numbers them."""
    calls: dict[tuple[str, int], Call] = {}
    written: dict[Call, tuple[int, int]] = {}
    for slot in sorted(files, key=lambda each: each.order):
        number = slot.micro_step or 0
        name = f"{slot.tag}#{number}" if number else slot.tag
        call = calls.setdefault((name, slot.micro_step is None), Call(name, "", "save", kind="value", is_node=False))
        try:
            tensor = describe_npy(files[slot])
        except DumpError as error:
            tensor = lost(error, remarks)
        call.inputs["value" if slot.key is None else f"value.{slot.key}"] = tensor
        status = os.lstat(files[slot])
        call.outputs, written[call] = call.inputs, (status.st_mtime_ns, status.st_ino)
    yield from sorted(written, key=written.__getitem__)
