"""Follows the option `enabled` in a configuration file that is edited while the process runs."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from npu_probe.config import Config, make_config
from npu_probe.errors import ConfigError, warn


class Switch:
    """A look costs one `stat`. The file is read only once it has changed."""

    def __init__(self, file: str | os.PathLike[str], config: Config, set_enabled: Callable[[bool], None]) -> None:
        self._file = Path(os.path.expanduser(file)).absolute()
        self._dump_path = config.dump_path
        self._enabled = config.enabled
        self._set_enabled = set_enabled
        self._broken = False
        self._stamp = self._take_stamp()
        self._last: Config | None = None
        with contextlib.suppress(ConfigError):
            self._last = self._read()

    def look(self) -> None:
        stamp = self._take_stamp()
        if stamp == self._stamp:
            return
        self._stamp = stamp
        try:
            config = self._read()
        except ConfigError as error:
            if not self._broken:
                warn(f"{error} Recording stays {'on' if self._enabled else 'off'} until the file is valid again.")
            self._broken = True
            return
        if stamp is not None and stamp[0] == 0:  # an editor empties the file before it writes it
            return
        if self._last is not None and config != dataclasses.replace(self._last, enabled=config.enabled):
            warn(f"Of the changes to {self._file}, only `enabled` applies to a running process. Restart for the rest.")
        self._last, self._broken = config, False
        if config.enabled != self._enabled:
            self._enabled = config.enabled
            self._set_enabled(config.enabled)

    def _read(self) -> Config:
        return make_config(self._file, {"dump_path": self._dump_path})

    def _take_stamp(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self._file)
        except OSError:
            return None
        return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
