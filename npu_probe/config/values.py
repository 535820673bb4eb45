"""Turns what people write for an option into its value. A parser raises ValueError with the remedy."""

import contextlib
import difflib
import itertools
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_MOST_ITEMS = 10**6  # of a list
_MOST_BYTES = 2**63
_MOST_SPELT_OUT = 1024  # a stride with no more members becomes a list of them, which CANN and earlier releases can read
_RANGE = re.compile(r"\s*(\d{1,19})\s*(?:-\s*(\d{1,19})\s*(?::\s*(\d{1,19})\s*)?)?")


@dataclass(frozen=True)
class Numbers:
    """A set of step or rank numbers, as inclusive ranges. No range means all."""

    ranges: tuple[tuple[int, int], ...] = ()
    strides: tuple[int, ...] = ()  # one for each range, or none if all are 1

    def __contains__(self, number: int) -> bool:
        return not self.ranges or any(a <= number <= b and (number - a) % by == 0 for a, b, by in self._strided())

    def __str__(self) -> str:
        texts = (str(a) if a == b else f"{a}-{b}" if by == 1 else f"{a}-{b}:{by}" for a, b, by in self._strided())
        return ",".join(texts) or "all"

    def below(self, limit: int) -> list[int]:
        """Its members that are less than `limit`, in order."""
        parts = {range(a, min(b + 1, limit), by) for a, b, by in self._strided()} or {range(limit)}
        return sorted(set().union(*parts))

    def _strided(self) -> Iterator[tuple[int, int, int]]:
        return ((a, b, by) for (a, b), by in zip(self.ranges, self.strides or itertools.repeat(1), strict=False))


def nearest(word: object, valid: Iterable[str]) -> str:
    """The end of an error message about a misspelt word."""
    names = list(valid)
    close = difflib.get_close_matches(str(word).lower(), [name.lower() for name in names], n=1, cutoff=0.5)
    guess = "".join(f"Did you mean {name!r}? " for name in names if name.lower() in close)
    return f"{guess}Valid: {', '.join(names)}."


def brief(value: object) -> str:
    """Its `repr`, cut to fit into an error message."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 300
    shortener.maxlist = shortener.maxtuple = shortener.maxdict = 20
    shortener.maxlevel = 3
    try:
        return shortener.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return f"this {type(value).__name__}"


def listed(value: object) -> list[Any]:
    if isinstance(value, str):
        value = filter(None, map(str.strip, re.split("[,\N{FULLWIDTH COMMA}]", value)))
    if not isinstance(value, Iterable) or isinstance(value, Mapping):
        return [value]
    items = list(itertools.islice(value, _MOST_ITEMS + 1))
    if len(items) > _MOST_ITEMS:
        raise ValueError(f"A list may have {_MOST_ITEMS:,} items at most. Give ranges or patterns instead.")
    return items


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
    parts: list[tuple[int, int, int]] = []
    for item in [value] if isinstance(value, range) else listed(value):
        if isinstance(item, range):
            if not item:
                continue
            item = f"{min(item[0], item[-1])}-{max(item[0], item[-1])}:{abs(item.step)}"
        match = _RANGE.fullmatch(str(item))
        first, last, stride = (int(match[1]), int(match[2] or match[1]), int(match[3] or 1)) if match else (0, 0, 0)
        if first > last or not stride:
            raise ValueError('Give numbers from 0 up, or rising ranges, such as [0, "4-6"]. "0-900:100" has a stride.')
        if stride > 1 and (last - first) // stride < _MOST_SPELT_OUT - len(parts):
            parts += [(number, number, 1) for number in range(first, last + 1, stride)]
        else:
            parts.append((first, last, stride))
    strides = tuple(stride for _, _, stride in parts)
    return Numbers(tuple((first, last) for first, last, _ in parts), strides if set(strides) - {1} else ())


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
    size = float(match[1]) * _UNITS[match[2] or ""] if match else 0
    if size > _MOST_BYTES:
        raise ValueError('Give at most 2**63 bytes. "1000TB" is as good as no limit.')
    if size < 1:
        raise ValueError('Give a positive number of bytes, such as 1000000, "500MB" or "2GiB".')
    return int(value) if isinstance(value, Integral) else int(size)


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
    runs = numbers(value.replace("|", ",") if isinstance(value, str) else value)
    if runs.strides:
        raise ValueError(f"CANN knows no strides, so one may have {_MOST_SPELT_OUT:,} members at most.")
    return runs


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
