from npu_probe.summary.model import Summary

_Sizes = tuple[int, ...]

def summarize(
    storage: int,
    size: int,
    offset: int,
    kind: int,
    shape: _Sizes,
    stride: _Sizes,
    result: type[Summary],
    /,
    *box: _Sizes | int,
) -> Summary | None: ...
def fingerprint(storage: int, size: int, offset: int, width: int, shape: _Sizes, stride: _Sizes, /) -> str | None: ...
def copy(storage: int, size: int, offset: int, width: int, shape: _Sizes, stride: _Sizes, /) -> bytearray | None: ...
def rows(
    storage: int, size: int, offset: int, kind: int, shape: _Sizes, stride: _Sizes, width: int, /
) -> bytearray | None: ...
def select(most: str, /) -> str: ...
