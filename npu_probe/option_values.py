"""Turns what people write for an option into its value. A parser raises ValueError with the remedy."""

import contextlib
import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass(frozen=True)
class Numbers:
    """A set of step or rank numbers, as inclusive ranges. No range means all."""

    ranges: tuple[tuple[int, int], ...] = ()

    def __contains__(self, number: int) -> bool:
        return not self.ranges or any(first <= number <= last for first, last in self.ranges)

    def __str__(self) -> str:
        return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in self.ranges) or "all"


def nearest(word: object, valid: Iterable[str]) -> str:
    """The end of an error message about a misspelt word."""
    names = list(valid)
    close = difflib.get_close_matches(str(word).lower(), [name.lower() for name in names], n=1, cutoff=0.5)
    guess = "".join(f"Did you mean {name!r}? " for name in names if name.lower() in close)
    return f"{guess}Valid: {', '.join(names)}."


def listed(value: object) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in re.split("[,\N{FULLWIDTH COMMA}]", value) if part.strip()]
    return list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]


def choice(*valid: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        for name in valid:
            if str(value).strip().lower() == name.lower():
                return name
        raise ValueError(nearest(value, valid))

    return parse


def numbers(value: object) -> Numbers:
    if isinstance(value, Numbers):
        return value
    if isinstance(value, str) and value.strip().lower() == "all":
        return Numbers()
    if isinstance(value, range) and value.step == 1 and value:
        value = f"{value.start}-{value.stop - 1}"
    ranges = []
    for item in listed(value):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", str(item))
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError('Give numbers from 0 up, or rising ranges, such as [0, "4-6"].')
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return Numbers(tuple(ranges))


def token_range(value: object) -> tuple[int, int]:
    ends = [str(end).strip() for end in (re.split("[-,]", value) if isinstance(value, str) else listed(value))]
    if len(ends) != 2 or not all(end.isdecimal() for end in ends) or int(ends[0]) > int(ends[1]):
        raise ValueError("Give the first and the last root call, counted from 0, such as [0, 3].")
    return int(ends[0]), int(ends[1])


def globs(value: object) -> tuple[str, ...]:
    items = listed(value)
    if not all(isinstance(item, str) for item in items):
        raise ValueError('Give a pattern in quotes or a list of them, such as ["*.mlp", "aten.mm"].')
    return tuple(items)


def glob(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("Give one pattern in quotes.")
    return value.strip()


def positive(value: object) -> int:
    if not str(value).strip().isdecimal() or int(str(value)) < 1:
        raise ValueError("Give a whole number from 1 up.")
    return int(str(value))


def how_often(value: object) -> int:
    try:
        return int(str(value)) if str(value).strip().isdecimal() else int(switch(value))
    except ValueError:
        raise ValueError("Give how often at most, or true for once.") from None


def factor(value: object) -> float:
    with contextlib.suppress(ValueError):
        if 1 < float(str(value)) < float("inf"):
            return float(str(value))
    raise ValueError("Give a number above 1.")


def size(value: object) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?)\s*([kmgt]i?)?b?", str(value).strip().lower().replace("_", ""))
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < 1:
        raise ValueError('Give a positive number of bytes, such as 1000000, "500MB" or "2GiB".')
    return int(value) if isinstance(value, Integral) else size


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("Give true or false.")
    return word in ("true", "yes", "on", "1")


def folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("Give the path of a folder.")
    if re.search(r"[\x00-\x1f]", os.fspath(value)):  # what JSON and TOML make of "runs\new"
        raise ValueError("It holds a control character. Write a path with forward slashes.")
    return Path(os.path.expanduser(value)).absolute()  # absolute, because the run may change its directory


def file(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.path.isfile(os.path.expanduser(value)):
        raise ValueError("Give the path of a file that exists.")
    return Path(os.path.expanduser(value)).absolute()


def graph_runs(value: object) -> Numbers:
    return numbers(value.replace("|", ",") if isinstance(value, str) else value)


def ge_names(value: object) -> tuple[str, ...]:
    names = listed(value.replace(" ", ",") if isinstance(value, str) else value)
    if not all(isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_/.]+", name) for name in names):
        raise ValueError('Give whole names from the graph text, such as ["Add_1"]: letters, digits, _, / and . only.')
    return tuple(names)


def name_parts(value: object) -> tuple[str, ...]:
    parts = listed(value)
    if not all(isinstance(part, str) and re.fullmatch(r"[\w.]+", part) for part in parts):
        raise ValueError('Give parts of names, with no wildcards, such as ["addmm", "aten.relu"].')
    return tuple(parts)
