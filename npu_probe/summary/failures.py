"""Errors that a device reports late, to whoever calls it next. They are the user's, even when that caller is us.

After a failed launch, torch_npu's task queue raises once and then drops every operator. If we kept that one error,
the run would go on with garbage.
"""

import re
from collections import deque

INCOMPLETE = "The device has reported an error, so the dump is incomplete."

# How torch_npu's queue and CUDA word the failure of earlier work. A call that is refused at once reads differently.
_LATE = re.compile(
    r"Inner error (is reported|happened)|UCE ERROR|ECC ERROR|FORCE STOP|LINK ERROR|SUSPECT \w+ ERROR|OP RETRY FAILED"
    r"|error code is 507\d{3}|stream synchronize failed"
    r"|CUDA error: (?!out of memory|operation not permitted)"
)
_held: deque[BaseException] = deque(maxlen=1)  # the device's queue belongs to the process, and so does its error


def is_device_failure(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _LATE.search(str(error)) is not None


def pass_on(error: BaseException) -> None:
    """For a handler on the user's thread that would otherwise go on."""
    if is_device_failure(error):
        raise error


def hold(error: BaseException) -> None:
    """Keeps a device's failure that one of our threads has met, for `raise_held`. CUDA repeats its own."""
    if is_device_failure(error) and "CUDA error" not in str(error) and not _held:
        _held.append(error)


def raise_held() -> None:
    """Call it on the user's thread. It raises each error once, as the device would have."""
    if _held:
        raise _held.pop()
