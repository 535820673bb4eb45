"""Writes the rows of a comparison as CSV or XLSX, as they come."""

import contextlib
import csv
import io
import math
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from npu_probe.analysis.step_comparison import ComparedStep
from npu_probe.analysis.tables.rows import COLUMNS, Cell, rows
from npu_probe.errors import ConfigError
from npu_probe.interop.export.targets.csv import as_plain_text

File = str | os.PathLike[str]
WriteRow = Callable[[list[Cell]], object]
SHEET_ROWS = 2**20  # Excel's limit
_WIDTHS = {"name": 56, "module": 30, "op": 28, "reference_name": 56, "source": 60}


class Tables:
    wants_more = True

    def __init__(self, writers: list[WriteRow]) -> None:
        self._writers = writers
        self._diverged_in = math.inf

    def add(self, step: int, rank: int, compared: ComparedStep) -> None:
        culprits = {each.name for each in compared.result.culprits if step <= self._diverged_in}
        if culprits:
            self._diverged_in = step
        for row in rows(step, rank, compared, culprits):
            self.write(row)

    def write(self, row: list[Cell]) -> None:
        for write in self._writers:
            write(row)


@contextlib.contextmanager
def open_tables(csv_path: File | None, xlsx_path: File | None) -> Iterator[list[Tables]]:
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(opener(stack.enter_context(output_file(path))))
            for path, opener in ((csv_path, _csv), (xlsx_path, workbook))
            if path is not None
        ]
        yield [Tables(writers)] if writers else []


@contextlib.contextmanager
def output_file(path: File) -> Iterator[BinaryIO]:
    """Fails before the work is done, and replaces an older file only with a whole one."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"Cannot write to {path!r}. Give the path of a file.")
    given = Path(os.path.expanduser(path))
    in_place = given.exists() and not given.is_file()  # a pipe or a device
    final = given if in_place else given.resolve()
    draft = final if in_place else final.with_name(f".npu-probe-{uuid.uuid4().hex}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        file = draft.open("wb")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
    try:
        with file:
            yield file
        if not in_place:
            draft.replace(final)
    finally:
        if not in_place:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _csv(file: BinaryIO) -> Iterator[WriteRow]:
    # Without the byte order mark, Excel reads UTF-8 as the local code page.
    with io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="") as text:
        table = csv.writer(text)
        table.writerow(COLUMNS)
        yield lambda row: table.writerow(map(as_plain_text, row))


@contextlib.contextmanager
def workbook(file: BinaryIO, columns: Sequence[str] = COLUMNS) -> Iterator[WriteRow]:
    try:
        import xlsxwriter
    except ImportError:
        raise ConfigError("Writing XLSX needs XlsxWriter. Run `pip install XlsxWriter`, or write CSV.") from None
    with (
        tempfile.TemporaryDirectory() as scratch,
        xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}) as book,
    ):
        sheets = _Sheets(book, columns)
        yield sheets.write


class _Sheets:
    def __init__(self, book: Any, columns: Sequence[str]) -> None:
        self._book, self._columns = book, columns
        self._bold = book.add_format({"bold": True})
        self._red = book.add_format({"bg_color": "#FFC7CE"})
        self._result_at = columns.index("call_result") if "call_result" in columns else None
        self._begin()

    def write(self, row: list[Cell]) -> None:
        if self._row == SHEET_ROWS:
            self._begin()
        fill = self._red if self._result_at is not None and row[self._result_at] == "culprit" else None
        for column, cell in enumerate(row):
            if isinstance(cell, int | float) and math.isfinite(cell):
                self._sheet.write_number(self._row, column, cell, fill)
            elif cell is not None:
                self._write_text(column, str(cell).encode(errors="backslashreplace").decode(), fill)
        self._row += 1

    def _write_text(self, column: int, text: str, fill: Any) -> None:
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would copy it into the sheet as markup
            self._sheet.write_rich_string(self._row, column, text[0], text[1], text[2:])
        else:
            self._sheet.write_string(self._row, column, text, fill)

    def _begin(self) -> None:
        number = len(self._book.worksheets()) + 1
        self._sheet, self._row = self._book.add_worksheet("values" if number == 1 else f"values {number}"), 1
        self._sheet.write_row(0, 0, self._columns, self._bold)
        self._sheet.freeze_panes(1, 3)
        self._sheet.autofilter(0, 0, SHEET_ROWS - 1, len(self._columns) - 1)
        for column, name in enumerate(self._columns):
            self._sheet.set_column(column, column, _WIDTHS.get(name, max(len(name) + 4, 12)))
