"""Runs this checkout's benchmarks on the package of another one, for figures side by side.

git worktree add /tmp/old COMMIT && (cd /tmp/old && python setup.py build_ext --inplace)
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT, environment


def run_with(checkout, module, *arguments, paths=(), **options):
    """`python -m module arguments`, in a process that imports npu_probe from `checkout` and all else from here."""
    package = Path(checkout, "npu_probe").absolute()
    if not package.is_dir():
        sys.exit(f"{checkout} is no checkout of npu_probe: it has no folder of that name.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "npu_probe").symlink_to(package)
        # PYTHONPATH would not do: the working directory, with its own npu_probe, comes before it.
        source = f"import runpy, sys; sys.path.insert(0, {folder!r}); runpy.run_module({module!r}, None, '__main__')"
        variables = environment(PYTHONPATH=os.pathsep.join(map(str, [ROOT, *paths])))
        return subprocess.run([sys.executable, "-c", source, *map(str, arguments)], env=variables, text=True, **options)
