"""`assert_close`, for test suites."""

from typing import Any

from npu_probe.analysis.comparison import Dump, compare
from npu_probe.analysis.result import Comparison
from npu_probe.report.verdict import format_result


def assert_close(target: Dump, reference: Dump, **options: Any) -> Comparison:
    """Raise AssertionError with the report, unless the runs are identical or differ by rounding alone."""
    __tracebackhide__ = True
    result = compare(target, reference, **options)
    if not result.passed:
        raise AssertionError(format_result(result))
    return result
