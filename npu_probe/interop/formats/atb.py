"""The dumps of the ATB probe library: a folder for each operation, nested as the operations are."""

import csv
import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_probe.errors import DumpError
from npu_probe.interop import layouts
from npu_probe.interop.calls import Call, Remarks, Stored, broken, item_size, lost, read_elements, unknown_inputs
from npu_probe.interop.foreign import BY_NAME, claim, make_run
from npu_probe.storage.format import encode_float
from npu_probe.storage.reader import Run
from npu_probe.summary.model import Summary

TITLE = "ATB dump"
PATTERN = re.compile(
    r"(?P<process>/(?P<device>\d+)_\d+)/(?P<round>\d+)/"
    r"(?:(?P<op>(?:\d+_[^/]+/)+)(?P<when>before|after)/(?P<port>(?:in|out)tensor\d+)\.bin|statistic\.csv)$"
)
_LIMITS = (
    "An ATB dump has no source lines, and holds only what its filter_level, ids and save_child let through. "
    "A rank is a device, and a step is an execution count.",
    BY_NAME,
)
_DTYPES = {
    **{0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32"},
    **{9: "int64", 10: "uint64", 11: "float64", 12: "bool", 16: "complex64", 17: "complex128", 27: "bfloat16"},
    **{35: "float8_e5m2", 36: "float8_e4m3fn"},
}
_DTYPE_NAMES = {"float": "float32", "double": "float64", "bf16": "bfloat16"}
_LONGEST_HEADER = 2**14

Place = tuple[str, ...]  # an operation's folders, such as ("0_Layer", "2_Linear")
Ports = dict[Place, dict[tuple[bool, str], Stored]]  # by whether it is a result, and its name


def open_dump(folder: Path, matches: list[re.Match[str]]) -> Run:
    files: dict[int, dict[int, list[re.Match[str]]]] = defaultdict(lambda: defaultdict(list))
    places: dict[Any, str] = {}
    for match in matches:
        device, step = int(match["device"]), int(match["round"])
        claim(places, (device, step), match.string[: match.end("round")])
        files[device][step].append(match)
    return make_run(folder, TITLE, files, _describe, _LIMITS)


def _describe(files: list[re.Match[str]], remarks: Remarks) -> Iterator[Call]:
    folder = Path(files[0].string[: files[0].end("round")])
    ports: Ports = defaultdict(dict)
    by_name = {_library_name(match): Path(match.string) for match in files if match["op"]}
    for match in files:
        if match["op"]:
            try:
                stored = _tensor(Path(match.string), by_name, remarks)
            except DumpError as error:
                stored = lost(error, remarks)
            ports[tuple(match["op"].split("/")[:-1])][match["when"] == "after", match["port"]] = stored
    if not all(match["op"] for match in files):
        _add_statistics(folder / "statistic.csv", ports, remarks)
    calls: dict[Place, Call] = {}
    for place in sorted({each[:depth] for each in ports for depth in range(1, len(each) + 1)}, key=len):
        name, parent = ".".join(place), calls.get(place[:-1])
        call = calls[place] = Call(name, name, place[-1].partition("_")[2], parent=parent)
        for (is_result, port), stored in sorted(ports[place].items(), key=lambda item: (len(item[0][1]), item[0])):
            (call.outputs if is_result else call.inputs)[port] = stored
        call.inputs = call.inputs or unknown_inputs()
        call.arguments = _parameters(folder.joinpath(*place, "op_param.json"), remarks)
        if parent is not None:
            parent.kind = "module"
    for place in sorted(calls, key=lambda place: (*(int(part.partition("_")[0]) for part in place), math.inf)):
        yield calls[place]


def _library_name(match: re.Match[str]) -> str:
    """What one file calls another: `0_2_outtensor0.bin` for `0_Layer/2_Linear/after/outtensor0.bin`."""
    ids = (folder.partition("_")[0] for folder in match["op"].split("/")[:-1])
    return "_".join((*ids, match["port"])) + ".bin"


def _header(path: Path) -> tuple[dict[str, str], int]:
    """Its fields, and its length."""
    with path.open("rb") as file:
        start = file.read(_LONGEST_HEADER)
    end = re.search(rb"^\$End=.*\n", start, re.MULTILINE)
    if end is None:
        raise ValueError("its header has no end")
    return dict(line.split("=", 1) for line in start[: end.start()].decode().splitlines()), end.end()


def _tensor(path: Path, by_name: dict[str, Path], remarks: Remarks) -> Stored:
    """From `filter_level` 1 on, a tensor is saved once. Each further file has its own shape, and names the first."""
    try:
        fields, start = _header(path)
        code, layout = int(fields["dtype"]), int(fields["format"])
        shape = tuple(int(size) for size in fields["dims"].split(",") if size)
        if "data" in fields:
            if fields["data"] not in by_name:
                remarks.note("Tensors that ATB's filter_level left out are not compared. Dump with filter_level 0.")
                return Stored(_DTYPES.get(code, ""), shape, reason="ATB's filter_level left it out")
            path = by_name[fields["data"]]
            fields, start = _header(path)
        offset, length = map(int, fields["$Object.data"].split(","))
    except (OSError, ValueError) as error:
        raise broken(path, error) from None
    except KeyError as error:
        raise broken(path, f"its header lacks {error}") from None
    if code not in _DTYPES:
        remarks.note(f"Tensors of ATB's data type {code} are not read, so they are not compared.")
        return Stored(f"atb_type_{code}", shape, reason=f"torch has no match for ATB's data type {code}")
    dtype = _DTYPES[code]
    if offset < 0 or math.prod(shape) * item_size(dtype) > length:
        raise broken(path, f"a {dtype}{list(shape)} does not fit the {length:,} bytes that it is given")
    if layout not in layouts.PLAIN:
        remarks.note(f"ATB does not record the original shape of tensors in layout {layout}. They are read as stored.")
    return Stored(dtype, shape, functools.partial(read_elements, path, start + offset, dtype, shape))


def _add_statistics(table: Path, ports: Ports, remarks: Remarks) -> None:
    """The table lists every tensor, so it also shows which files are missing."""
    try:
        for row in csv.DictReader(table.read_text(errors="replace").splitlines(), restval=""):
            place = tuple(map("{}_{}".format, map(int, row["Op Id"].split("_")), row["Op Name"].split("/")))
            side = row["Input/Output"]
            key = side == "output", f"{side.removesuffix('put')}tensor{int(row['Index'])}"
            if key in ports[place] or (True, key[1]) in ports[place]:
                continue
            if row["Tensor Path"] != "N/A":
                ports[place][key] = lost(DumpError(f"{table} lists {row['Tensor Path']}, which is missing."), remarks)
                continue
            remarks.note("ATB's statistics cannot show that two tensors agree. Dump with task 'tensor' to compare.")
            shape = tuple(int(size) for size in row["Shape"].split("x") if size.isdecimal())
            summary = Summary(*(_finite(row[column]) for column in ("Min", "Max", "Mean", "Norm")))  # type: ignore[arg-type]
            dtype = _DTYPE_NAMES.get(row["Dtype"], row["Dtype"])
            shown = ", ".join(f"{column.lower()} {row[column]}" for column in ("Min", "Max", "Mean", "Norm"))
            reason = "only ATB's statistics" + (f": {shown}" if summary.norm is None else "")
            ports[place][key] = Stored(dtype, shape, reason=reason, summary=summary)
    except (OSError, ValueError, KeyError, csv.Error) as error:
        remarks.damaged(str(broken(table, error)))


def _finite(text: str) -> float | None:
    number = math.nan if text == "N/A" else float(text)
    return number if math.isfinite(number) else None


def _parameters(path: Path, remarks: Remarks) -> dict[str, Any]:
    try:
        return dict(_flat("", json.loads(path.read_bytes())))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        remarks.note(str(broken(path, error)))
        return {}


def _flat(path: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, dict | list):
        for key, member in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _flat(f"{path}.{key}" if path else str(key), member)
    elif path:
        yield path, encode_float(item) if isinstance(item, float) else item
