"""What the processes started under one `NPU_PROBE` share, through the environment."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npu_probe.config import Config

VARIABLE = "NPU_PROBE"
JOB_VARIABLE = "NPU_PROBE_JOB"


@dataclasses.dataclass
class Job:
    target: str  # the value of the variable
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # the flags of `npu-probe run`
    id: str = dataclasses.field(default_factory=lambda: os.urandom(8).hex())
    directory: str = dataclasses.field(default_factory=os.getcwd)
    first_pid: int | None = None  # the outermost Python process with this RANK, or with none
    rank: str | None = None
    settled: dict[str, Any] | None = None  # the configuration as it was first read

    @classmethod
    def join(cls) -> "Job":
        """The job that this process has inherited, or a new one."""
        try:
            job = cls(**json.loads(os.environ[JOB_VARIABLE]))
        except (KeyError, TypeError, ValueError):
            job = None
        if job is None or job.target != os.environ[VARIABLE]:
            job = cls(os.environ[VARIABLE])
        if job.first_pid is None or job.rank != os.environ.get("RANK"):
            job.first_pid, job.rank = os.getpid(), os.environ.get("RANK")
        job.export()
        return job

    def export(self) -> None:
        os.environ.update({VARIABLE: self.target, JOB_VARIABLE: json.dumps(vars(self))})

    @property
    def _path(self) -> Path:
        return Path(self.directory, os.path.expanduser(self.target))

    @property
    def file(self) -> Path | None:
        """The configuration file. None if the variable names a folder."""
        from npu_probe.config.files import SUFFIXES  # while Python starts, other packages may not be on the path yet

        named_like_one = self._path.suffix.lower() in SUFFIXES and not self.target.endswith(os.sep)
        return self._path if os.path.isfile(self._path) or (named_like_one and not os.path.isdir(self._path)) else None

    def config(self) -> "Config":
        """The first reading holds for the whole job, except `enabled`. So a broken edit cannot stop a new worker."""
        from npu_probe.config import make_config
        from npu_probe.errors import ConfigError
        from npu_probe.storage.following import make_capture_config

        file = self.file
        try:
            config = make_capture_config(
                file, self.options, {"step_on": "auto", "dump_path": None if file else self._path}
            )
        except ConfigError:
            if self.settled is None:
                raise
            return make_config(None, self.settled)
        if self.settled is None:
            self.settled = config.as_json()
        return make_config(None, {**self.settled, "enabled": config.enabled})
