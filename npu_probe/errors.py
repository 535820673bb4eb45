"""The errors and the warning that npu_probe raises."""

import logging
import warnings


class ProbeError(Exception):
    """Base of our errors. The message names the cause and the remedy."""


class ConfigError(ProbeError, ValueError):
    """An option or a configuration file is not valid."""


class DumpError(ProbeError):
    """A dump cannot be written or read."""


class NonFiniteError(ProbeError):
    """A call made a NaN or an infinity, and `on_nonfinite="raise"` asked to stop there."""


class ProbeWarning(UserWarning):
    """Something was not recorded. The dump holds the same message."""


def warn(message: str) -> None:
    """Issue a ProbeWarning. It never raises, also under `-W error`: the user's run must go on."""
    try:
        warnings.warn(f"npu_probe: {message}", ProbeWarning, stacklevel=2)
    except ProbeWarning:
        logging.getLogger("npu_probe").warning("npu_probe: %s", message)
