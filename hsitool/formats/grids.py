"""The cells of a CSV or xlsx file, as text."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hsitool.errors import HsiError, reading
from hsitool.progress import log
from hsitool.stores.store import check_exists

MISSING = ("na", "n/a", "#n/a", "nan", "null", "-", "?")

Line = tuple[int, list[str]]


def read_grid(path: Path, heading: str | None = None, sheet: str | None = None) -> list[Line]:
    """The rows that are not empty, each with its number.

    A known `heading` settles the separator, and is looked for on a workbook's first sheet, not its largest.
    """
    check_exists(path)
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods")
    if sheet and not is_workbook:
        raise HsiError(f"{path} is not a workbook. Leave out --sheet.")
    with reading(path):
        grid = _read_sheet(path, heading, sheet) if is_workbook else _read_csv(path, heading)
    return [(number, cells) for number, cells in enumerate(grid, 1) if any(cells)]


def as_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():  # a spreadsheet holds 7 as 7.0
        cell = int(cell)
    return re.sub("[\0\x1a\ufeff\u200b]", "", str(cell)).strip()


def _read_sheet(path: Path, heading: str | None, name: str | None) -> list[list[str]]:
    from python_calamine import CalamineWorkbook

    with CalamineWorkbook.from_path(path) as workbook:
        if name and name not in workbook.sheet_names:
            raise HsiError(f"{path} has no sheet `{name}`. Choose from: {', '.join(workbook.sheet_names)}.")
        names = [name] if name else workbook.sheet_names[: 1 if heading else None]
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names]
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    if sum(sheet.height > 0 for sheet in sheets) > 1:
        log.warning(f"{path} has several sheets. Reading the largest, `{sheet.name}`; --sheet NAME reads another.")
    grid = [[as_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():  # one subject or blank for several rows
        for row in grid[top : bottom + 1]:
            row[left] = grid[top][left]
    return grid


def _read_csv(path: Path, heading: str | None) -> list[list[str]]:
    import chardet

    data = path.read_bytes()
    text = data.decode(chardet.detect(data, max_bytes=len(data) or 1)["encoding"] or "utf-8")
    separator = _beside(heading, text) if heading else max("\t;|,", key=functools.partial(_regularity, text[:100_000]))
    tidy = functools.cache(as_text)  # equal cells are then one object
    *grid, last = ([*map(tidy, cells)] for cells in _split(text + "\n\n", separator))
    if last:
        raise HsiError(f"{path} line {len(grid) + 1} opens a quote that is never closed. Close or remove it.")
    return grid


def _split(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _beside(heading: str, text: str) -> str:
    """The separator that stands beside a heading. Counting would fail where cells, like paths, are full of others."""
    found = re.search(rf'(?im)^\W*?{heading}[" ]*([,;\t|])|([,;\t|])[" ]*{heading}[" ]*(?:[,;\t|\r]|$)', text)
    return found[1] or found[2] if found else ","


def _regularity(text: str, separator: str) -> int:
    """How many rows a separator splits, and above all how many it splits alike."""
    widths = Counter(len(cells) for cells in itertools.islice(_split(text, separator), 1000) if len(cells) > 1)
    return 4 * max(widths.values(), default=0) + widths.total()
