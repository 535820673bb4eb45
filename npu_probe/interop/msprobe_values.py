"""Reads msprobe's JSON files, and the nests of tensors and plain values in them."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_probe.errors import DumpError
from npu_probe.interop.calls import Remarks, Stored, broken, lost
from npu_probe.interop.pt_files import describe_pt
from npu_probe.storage.format import encode_float
from npu_probe.summary.model import ONLY_STATISTICS, Summary

TENSOR_FOLDER = "dump_tensor_data"  # `dump_data_dir` in the file is wrong once the dump has been moved


def read_json(path: Path) -> dict[str, Any]:
    """Python's own parser takes the bare NaN and Infinity."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise broken(path, error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise broken(path, f"it is no whole JSON text ({error})") from None
    if not isinstance(content, dict):
        raise broken(path, "it holds no JSON object")
    return content


def is_leaf(nest: Any) -> bool:
    """A tensor or a plain value, as against a mapping of them."""
    return isinstance(nest, dict) and isinstance(nest.get("type"), str)


def leaves(nest: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if is_leaf(nest):
        yield path, nest
    elif isinstance(nest, dict | list):
        for key, member in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from leaves(member, f"{path}.{key}" if path else str(key))


def is_tensor(leaf: dict[str, Any]) -> bool:
    return "shape" in leaf and "dtype" in leaf


def plain(leaf: dict[str, Any]) -> Any:
    value = leaf.get("value")
    if isinstance(value, float):
        return encode_float(value)
    return value if isinstance(value, bool | int | str) else f"<{leaf['type'].rpartition('.')[2]}>"


def stored(leaf: dict[str, Any], folder: Path, remarks: Remarks) -> Stored:
    """The file if there is one, and else the statistics."""
    dtype, shape = str(leaf["dtype"]).removeprefix("torch."), tuple(map(int, leaf["shape"]))
    name = leaf.get("data_name")
    if isinstance(name, str) and name.endswith(".pt"):
        try:
            if Path(name).name != name:
                raise broken(folder / TENSOR_FOLDER, f"the dump names {name!r}, which lies outside it")
            return describe_pt(folder / TENSOR_FOLDER / name)[0]
        except DumpError as error:
            reason = lost(error, remarks).reason
            return Stored(dtype, shape, reason=reason, summary=_summary(leaf, shape))
    summary = _summary(leaf, shape)
    return Stored(dtype, shape, reason=None if summary else "msprobe took no statistics of it", summary=summary)


def _summary(leaf: dict[str, Any], shape: tuple[int, ...]) -> Summary | None:
    given = (leaf.get(key) for key in ("Min", "Max", "Mean", "Norm"))
    least, most, *sums = (each if isinstance(each, int | float) else None for each in given)
    # Under the same key, its mode `xor` has a longer sum, which does not see the order of the elements.
    checksum = f"crc32:{leaf['md5']}" if re.fullmatch("[0-9a-f]{8}", str(leaf.get("md5"))) else None
    if 0 in shape:
        return Summary(nan_count=0, inf_count=0, fingerprint="empty")
    if least is None or most is None:
        return Summary(fingerprint=checksum, reason=ONLY_STATISTICS) if checksum else None
    finite = [each if each is not None and math.isfinite(each) else None for each in (least + 0, most + 0, *sums)]
    nans, infs = (int(test(least) or test(most)) for test in (math.isnan, math.isinf))
    return Summary(finite[0], finite[1], finite[2], finite[3], nans, infs, checksum, reason=ONLY_STATISTICS)
