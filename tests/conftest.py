import itertools
import tempfile
from pathlib import Path

import pytest
import torch

import npu_probe

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _close_probes():
    """That of the compile backend stays open until the process ends, and would record the next test."""
    yield
    for probe in list(npu_probe.Probe.open_probes):
        probe.close()


@pytest.fixture
def record(tmp_path):
    """record(model, run, **options) captures `run()` into a new folder, and returns the loaded dump."""
    numbers = itertools.count()

    def record(model, run, **options):
        folder = tmp_path / f"run{next(numbers)}"
        with npu_probe.capture(model, folder, **options):
            run()
        return npu_probe.load(folder)

    return record


@pytest.fixture
def big_folder():
    """Removed at once: pytest keeps `tmp_path` for three runs, and these dumps take gigabytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
