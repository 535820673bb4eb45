"""Where SingleSave keeps a tensor: data/<tag>/step<N>/rank<R>/[micro_step<M>/]<tag>[.<index or key>].npy"""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

PATTERN = re.compile(
    r"/data/(?P<tag>[^/]+)/step(?P<step>\d+)/rank(?P<rank>\d+)(/micro_step(?P<micro>\d+))?/(?P=tag)(\.(?P<key>[^/]+))?\.npy$"
)


class Slot(NamedTuple):
    tag: str
    step: int
    rank: int
    micro_step: int | None
    key: str | None  # within a list or dict

    @classmethod
    def of(cls, match: re.Match[str]) -> "Slot":
        micro, key = int(match["micro"]) if match["micro"] else None, unquote(match["key"]) if match["key"] else None
        return cls(unquote(match["tag"]), int(match["step"]), int(match["rank"]), micro, key)

    @property
    def order(self) -> tuple[object, ...]:
        key = self.key or ""
        return (
            self.step,
            self.rank,
            -1 if self.micro_step is None else self.micro_step,
            key.zfill(9) if key.isdecimal() else key,
        )

    def path(self, root: Path, suffix: str) -> Path:
        folder = root / "data" / _quoted(self.tag) / f"step{self.step}" / f"rank{self.rank}"
        folder = folder if self.micro_step is None else folder / f"micro_step{self.micro_step}"
        return folder / (_quoted(self.tag) + ("" if self.key is None else f".{_quoted(self.key)}") + suffix)


def _quoted(text: str) -> str:
    """msprobe's own name wherever that is a harmless one. No two texts get the same."""
    return re.sub(
        r"[^\w.-]|^\.", lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogatepass")), text
    )


def file_name(tag: str, suffix: str) -> str:
    return _quoted(tag) + suffix
