"""Excel workbooks, written row by row in constant memory. Strings are never interpreted as formulas."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

_MAX_ROW_COUNT = 2**20  # Excel's limit for one worksheet


class Sheet:
    """A table with a ``header`` row in ``book``. Beyond Excel's row limit it continues in ``name 2``, etc."""

    def __init__(self, book: Workbook, name: str, header: Sequence[str]) -> None:
        self._book, self._name, self._header, self._sheet_count = book, name, header, 0
        self._bold = book.add_format({"bold": True})
        self._start_worksheet()

    def _start_worksheet(self) -> None:
        self._sheet_count += 1
        self._sheet = self._book.add_worksheet(f"{self._name} {self._sheet_count}".removesuffix(" 1"))
        self._sheet.freeze_panes(1, 0)
        for column, name in enumerate(self._header):
            self._sheet.set_column(column, column, max(len(name) + 2, 12))
            self._sheet.write_string(0, column, name, self._bold)
        self._row = 1

    def add(self, cells: Sequence[object]) -> None:
        """Append the row ``cells``. Numbers are rounded to two decimals, and ``None`` is an empty cell."""
        if self._row == _MAX_ROW_COUNT:
            self._start_worksheet()
        for column, cell in enumerate(cells):
            if isinstance(cell, int | float):
                self._sheet.write_number(self._row, column, round(cell, 2))
            elif cell:
                text = str(cell).encode(errors="backslashreplace").decode()
                if text.startswith("<r>"):  # XlsxWriter would parse this prefix as rich-text markup
                    self._sheet.write_rich_string(self._row, column, text[0], text[1], text[2:])
                else:
                    self._sheet.write_string(self._row, column, text)
        self._row += 1


@contextmanager
def open_workbook(path: Path) -> Iterator[Workbook]:
    """Yield a workbook that is written to ``path`` if the block succeeds.

    Until then its rows are stored in a temporary directory whose name starts with that of ``path``.
    """
    with TemporaryDirectory(prefix=path.name, dir=path.parent) as temporary_directory:
        yield (
            book := Workbook(
                path, {"constant_memory": True, "tmpdir": temporary_directory, "use_zip64": True}
            )
        )
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None
