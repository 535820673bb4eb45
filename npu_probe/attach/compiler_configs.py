"""Applies the section `torchair` to each CompilerConfig that an unedited script creates."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from npu_probe.ascend import torchair_dump
from npu_probe.config import Config, TorchairDump
from npu_probe.errors import warn

# The second is the first under another name, and has a class of its own.
MODULES = tuple(
    f"{package}.configs.compiler_config" for package in ("torchair", "torch_npu.dynamo.torchair", "npugraph_ex")
)


class CompilerConfigs:
    """The section's values become the defaults, so what the script sets afterwards wins."""

    def __init__(self, config: Config, wanted: TorchairDump) -> None:
        self._ranks = config.ranks
        self._wanted = wanted
        self._folder: Path = config.dump_path / torchair_dump.FOLDERS[wanted.dump]
        self._prepared = False

    def patch(self, module: str) -> None:
        vendor_class: Any = getattr(sys.modules[module], "CompilerConfig", None)
        if vendor_class is None:
            warn(f"{module} has no CompilerConfig, so the section `torchair` is not applied to it.")
            return
        original = vendor_class.__init__

        @functools.wraps(original)
        def __init__(instance: Any, /, *args: Any, **kwargs: Any) -> None:
            original(instance, *args, **kwargs)
            try:
                self._apply(instance)
            except Exception as error:
                warn(f"The section `torchair` was not applied to a CompilerConfig. {error}")

        vendor_class.__init__ = __init__

    def _apply(self, instance: Any) -> None:
        if (torchair_dump.current_rank() or 0) not in self._ranks:
            return
        settings = torchair_dump.settings_for(instance, self._wanted, self._folder)
        if not self._prepared:
            torchair_dump.prepare_folder(self._folder)
            self._prepared = True
        torchair_dump.assign(instance, settings)

    def report_silence(self, outermost_pid: int | None) -> None:
        """Only in the outermost process, which ends after those that it has started."""
        if os.getpid() != outermost_pid:
            return
        rank = torchair_dump.current_rank()
        if (rank is None or rank in self._ranks) and not any(path.is_file() for path in self._folder.rglob("*")):
            warn(
                f"Nothing was dumped in {self._folder}: no selected process ran a graph of torchair or npugraph_ex "
                "with the settings of the section `torchair`."
            )
