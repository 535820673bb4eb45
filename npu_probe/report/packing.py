"""How data lies in the page: an index that is read at once, and gzipped blocks that are unpacked when looked at."""

import base64
import gzip
import math
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from npu_probe.storage.lines import encode

# A cell of a map is one byte. From 1 to `top` it stands for 10 ** ((byte - one) / steps), which is right within 10%.
CELLS = {"steps": 12, "one": 200, "top": 253, "absent": 254, "infinite": 255}


def write_index(file: BinaryIO, index: object) -> None:
    file.write(b'<script type="application/json" id="index">%s</script>\n' % encode(index).replace(b"<", b"\\u003c"))


def write_packed(file: BinaryIO, name: str, data: bytes) -> None:
    packed = base64.b64encode(gzip.compress(data, 5, mtime=0))
    file.write(b'<script type="application/gzip" id="%s">%s</script>\n' % (name.encode(), packed))


def number(value: Any) -> Any:
    """Seven digits pack better. What a JSON number cannot carry goes as text."""
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else str(value).replace("inf", "Infinity")
    return str(value) if isinstance(value, int) and abs(value) > 2**53 else value


def cells(sizes: NDArray[np.floating[Any]]) -> str:
    """A character for each, in row-major order. NaN stands for a cell that is absent."""
    with np.errstate(divide="ignore"):
        codes = np.clip(np.rint(np.log10(sizes) * CELLS["steps"]) + CELLS["one"], 1, CELLS["top"])
    kinds = [sizes == 0, np.isnan(sizes), np.isinf(sizes)]
    return np.select(kinds, [0, CELLS["absent"], CELLS["infinite"]], codes).astype(np.uint8).tobytes().decode("latin-1")
