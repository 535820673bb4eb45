"""Who this process is: its rank, its run, and the environment that decides its numerics."""

import datetime
import hashlib
import multiprocessing
import os
import platform
import shutil
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import npu_probe
from npu_probe.config import Config
from npu_probe.recording.shims import internals
from npu_probe.storage.folder import claim_folder, earlier_attempts
from npu_probe.storage.format import FORMAT_NAME, FORMAT_VERSION, Header
from npu_probe.storage.writer import Writer
from npu_probe.summary.model import SUMMARY_VERSION

_LIBRARIES = ("torch_npu", "numpy", "transformers", "triton", "deepspeed", "vllm", "sglang")
_NUMERICS_VARIABLES = (
    "ASCEND_LAUNCH_BLOCKING",
    "CLOSE_MATMUL_K_SHIFT",
    "CUBLAS_WORKSPACE_CONFIG",
    "HCCL_DETERMINISTIC",
    "INF_NAN_MODE_ENABLE",
    "NVIDIA_TF32_OVERRIDE",
)


class Identity(NamedTuple):
    rank: int | None  # None for a child process with no rank of its own
    world_size: int
    run_id: str
    launch_id: str = ""


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def identify() -> Identity:
    """Processes of one job get the same run id, and none of them waits for another."""
    family = _digest(bytes(multiprocessing.current_process().authkey))  # children inherit the key
    if dist.is_available() and dist.is_initialized():
        return Identity(dist.get_rank(), dist.get_world_size(), id_from_store() or family)
    return launcher_identity() or Identity(None if multiprocessing.parent_process() else 0, 1, family)


def launcher_identity(*shared: str) -> Identity | None:
    """What the variables of torchrun and its like say. `shared` is what else all ranks have in common."""
    if (rank := _variable("RANK", -1)) < 0:
        return None
    world_size = max(_variable("WORLD_SIZE", 1), rank + 1)
    return Identity(rank, world_size, _id_from_launcher(world_size, shared))


def id_from_store() -> str:
    """An id that the first rank to ask makes up. Empty if the store cannot hold it."""
    # torchrun's store may outlive a restart. Only on one node do all ranks count the same restarts.
    key = f"npu_probe/run{_attempt() if _is_on_one_node() else ''}"
    try:
        return str(internals.default_store().compare_set(key, "", uuid.uuid4().hex[:16]).decode())
    except RuntimeError:  # a store that cannot compare and set
        return ""


def _id_from_launcher(world_size: int, shared: tuple[str, ...]) -> str:
    """Two launches by hand with the same address and port get the same id."""
    return _digest(world_size, _job_id(), _attempt(), *map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT")), *shared)


def _job_id() -> str:
    """What all attempts of a job have in common. torchrun makes a log folder for each launch, but on each node."""
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent if _is_on_one_node() else ""
    return _digest(str(logs), *map(os.environ.get, ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")))


def _attempt() -> int:
    return _variable("TORCHELASTIC_RESTART_COUNT", 0)


def _is_on_one_node() -> bool:
    return _variable("LOCAL_WORLD_SIZE", 0) == _variable("WORLD_SIZE", 1)


def open_writer(config: Config, identity: Identity) -> Writer:
    """Claims this process's folder, and starts to write there."""
    folder, lock = claim_folder(config.dump_path, describe(config, identity), config.overwrite)
    try:
        budget = config.max_bytes or default_disk_budget(folder, identity)
        writer = Writer(folder, budget, config.queue_bytes, lock.release)
    except BaseException:
        lock.release()
        raise
    if _attempt() and (earlier := earlier_attempts(config.dump_path)):
        names = ", ".join(path.name for path in earlier.values())
        writer.note(f"The job was restarted, and this is attempt {_attempt()}. The dump's folder also holds {names}.")
    return writer


def default_disk_budget(folder: Path, identity: Identity) -> int:
    """Half of the free disk, shared among the ranks on this host."""
    return shutil.disk_usage(folder).free // 2 // max(1, _variable("LOCAL_WORLD_SIZE", min(identity.world_size, 16)))


def describe(config: Config, identity: Identity) -> Header:
    versions = {"npu_probe": npu_probe.__version__, "python": platform.python_version(), "torch": torch.__version__}
    versions |= {name: getattr(sys.modules[name], "__version__", "") for name in _LIBRARIES if name in sys.modules}
    return Header(
        format=FORMAT_NAME,
        version=FORMAT_VERSION,
        summary_version=SUMMARY_VERSION,
        run_id=identity.run_id,
        rank=identity.rank,
        world_size=identity.world_size,
        config=config.as_json(),
        versions={name: str(version) for name, version in versions.items()},
        device=_device_name(),
        flags=_numerics_flags(),
        started=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        launch_id=identity.launch_id,
        job_id=_job_id() if "TORCHELASTIC_RESTART_COUNT" in os.environ else "",
        attempt=_attempt(),
    )


def _device_name() -> str:
    for kind in ("npu", "cuda"):
        backend: Any = getattr(torch, kind, None)
        # Asking a device that is not initialised would initialise it, which changes the run.
        if hasattr(backend, "get_device_name") and backend.is_initialized():
            return f"{kind} {backend.get_device_name()}"
    return f"cpu {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def _numerics_flags() -> dict[str, Any]:
    backends: Any = torch.backends
    npu: Any = getattr(torch, "npu", None)
    readers: dict[str, Callable[[], Any]] = {
        "default_dtype": lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        "threads": torch.get_num_threads,
        "mkldnn": lambda: backends.mkldnn.enabled,
        "cudnn_tf32": lambda: backends.cudnn.allow_tf32,
        "cudnn_benchmark": lambda: backends.cudnn.benchmark,
    }
    if npu is not None and hasattr(npu, "is_initialized") and npu.is_initialized():
        readers |= {"npu_matmul_hf32": lambda: npu.matmul.allow_hf32, "npu_conv_hf32": lambda: npu.conv.allow_hf32}
    flags: dict[str, Any] = {name: os.environ[name] for name in _NUMERICS_VARIABLES if name in os.environ}
    for name, read in readers.items():
        try:
            flags[name] = read()
        except (AttributeError, RuntimeError):  # absent from this build, or set through a newer interface
            continue
    return flags
