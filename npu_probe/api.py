"""`compare` and `assert_close`, which take two dumps, or two models or functions to record first."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from npu_probe.analysis import comparison
from npu_probe.analysis.plan import Dump
from npu_probe.analysis.result import Comparison
from npu_probe.errors import ConfigError, ProbeError
from npu_probe.report.document import write_comparison

Subject = Dump | Callable[..., Any]
_OF_LIVE_RUNS = ("run", "inputs", "follow", "dump_path", "level", "include", "exclude", "step_on")
_NOT_OF_REPORTS = ("csv", "xlsx", "write_map", "workers", "progress")


def compare(target: Subject, reference: Subject | None = None, **options: Any) -> Comparison:
    """Find where `target` parts from `reference`. They are two dumps, or two modules or functions.

        npu_probe.compare("runs/npu", "runs/cpu")
        npu_probe.compare(model, reference_model, run=lambda m: m(**batch).loss.backward())
        npu_probe.compare(model, inputs=(x,))  # against a float32 copy on the CPU

    Modules and functions are given `inputs`, or handed to `run`, and left as they were. The reference follows the
    target unless `follow=False`, and the dumps are kept only in a `dump_path`.
    docs/reference/compare.md has all the options.
    """
    is_kept = not callable(target) or options.get("dump_path")
    with _dumps(target, reference, options) as dumps:
        result = comparison.compare(*dumps, **options)
    if result.gaps and not is_kept:
        result.notes.append("The dumps were not kept. To look into them, give a `dump_path`.")
    return result


def assert_close(target: Subject, reference: Subject | None = None, **options: Any) -> Comparison:
    """`compare`, which raises AssertionError unless the runs are identical or differ by rounding alone.

    The error has the verdict, and names a report that is kept.
    """
    __tracebackhide__ = True
    kept = options.get("dump_path")
    with _dumps(target, reference, options) as dumps:
        result = comparison.compare(*dumps, **options)
        if result.passed:
            return result
        try:
            report = Path(kept or tempfile.mkdtemp(prefix="npu-probe-")).expanduser() / "report.html"
            write_comparison(report, *dumps, **{key: options[key] for key in options.keys() - _NOT_OF_REPORTS})
        except (ProbeError, OSError) as error:
            raise AssertionError(f"{result}\n  report    It could not be written: {error}") from None
    raise AssertionError(f"{result}\n  report    {report}")


@contextlib.contextmanager
def _dumps(target: Subject, reference: Subject | None, options: dict[str, Any]) -> Iterator[tuple[Dump, Dump]]:
    """Records them if need be, and takes the options for that out of `options`."""
    own = {name: options.pop(name) for name in _OF_LIVE_RUNS if name in options}
    if not callable(target):
        if reference is None or callable(reference) or own:
            wrong = (
                f"`{next(iter(own))}` is for models and functions" if own else "A dump is compared with another dump"
            )
            raise ConfigError(f"{wrong}. Give two dumps, or a model with `inputs` or `run`.")
        yield target, reference
        return
    from npu_probe.live import record_both  # it imports torch, which two dumps do without

    kept = own.pop("dump_path", None)
    with contextlib.nullcontext(os.path.expanduser(kept)) if kept else tempfile.TemporaryDirectory() as folder:
        own = {"run": None, "inputs": None, "follow": True} | own
        yield record_both(target, reference, Path(folder), **own)  # type: ignore[arg-type]
