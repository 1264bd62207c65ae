"""Study tables: a row an image, in CSV or xlsx."""

import csv
import difflib
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hsitool.algorithms.splits import PARTS
from hsitool.errors import HsiError, listing, reading
from hsitool.progress import log
from hsitool.stores.store import check_exists

COLUMNS = ("image", "blank", "dark", "labels", "class", "subject", "split")
_SYNONYMS = {"mask": "labels", "patient": "subject", "white": "blank"}
_PARTS = {name: code for code, part in enumerate(PARTS) for name in (part, str(code))}
_PARTS |= {"training": 1, "val": 2, "valid": 2, "testing": 3}
_MISSING = ("na", "n/a", "#n/a", "nan", "null", "-", "?")


@dataclass(frozen=True)
class Row:
    table: Path
    line: int
    cells: dict[str, str]  # every known column that the table has; "" where the cell is empty

    def file(self, column: str) -> Path | None:
        cell = self.cells.get(column)
        return self.table.parent / Path(cell.replace("\\", "/")).expanduser() if cell else None

    @property
    def place(self) -> str:
        return f"{self.table} line {self.line}"

    @property
    def image(self) -> Path:
        path = self.file("image")
        assert path
        return path

    @property
    def part(self) -> int | None:
        return part_named(self.cells.get("split", ""))


def part_named(text: str) -> int | None:
    return _PARTS.get(text.lower())


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx")


def read_study(table: Path) -> list[Row]:
    check_exists(table)
    with reading(table):
        grid = _read_sheet(table) if table.suffix.lower() == ".xlsx" else _read_csv(table)
    lines = [(number, cells) for number, cells in enumerate(grid, 1) if any(cells)]
    start = next((i for i, (_, cells) in enumerate(lines) if "image" in map(str.lower, cells)), None)
    if start is None:
        raise HsiError(f"{table} has no column named `image`. A study table's columns are: {', '.join(COLUMNS)}.")
    headings = [heading.lower() for heading in lines[start][1]]
    _check_headings(table, headings)
    rows = []
    for number, cells in lines[start + 1 :]:
        if [cell.lower() for cell in cells] == headings:
            continue
        if any(cells[len(headings) :]):
            raise HsiError(
                f"{table} line {number} has more cells than there are headings. Quote any name with a comma."
            )
        named = dict(zip(headings, cells + [""] * len(headings), strict=False))
        # One name must compare equal however its accents were typed. Paths stay as they are on disk.
        named |= {key: unicodedata.normalize("NFC", named[key]) for key in ("subject", "class") if key in named}
        row = Row(table, number, {k: "" if named[k].lower() in _MISSING else named[k] for k in COLUMNS if k in named})
        if not row.cells["image"]:
            raise HsiError(f"{table} line {number} names no image. Fill in the cell or remove the row.")
        if row.cells.get("split") and row.part is None:
            raise HsiError(f"{table} line {number} has the split {row.cells['split']!r}. Use {', '.join(PARTS)}.")
        rows.append(row)
    if not rows:
        raise HsiError(f"{table} has no rows under its headings. Add a row for each image.")
    if twice := [path for path, count in Counter(row.image.resolve() for row in rows).items() if count > 1]:
        raise HsiError(f"{table} lists {listing(twice)} more than once. Keep one row an image.")
    return rows


def _read_sheet(table: Path) -> list[list[str]]:
    from python_calamine import CalamineWorkbook

    with CalamineWorkbook.from_path(table) as workbook:
        sheet = workbook.get_sheet_by_index(0, load_merged_cells=True)
    grid = [[_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():  # one subject or blank for several rows
        for row in grid[top : bottom + 1]:
            row[left] = grid[top][left]
    return grid


def _read_csv(table: Path) -> list[list[str]]:
    """The separator is the one that stands beside the heading `image`: paths are full of other candidates."""
    import chardet

    data = table.read_bytes()
    text = data.decode(chardet.detect(data)["encoding"] or "utf-8")
    beside = re.search(r'(?im)^\W*?image[" ]*([,;\t|])|([,;\t|])[" ]*image[" ]*(?:[,;\t|\r]|$)', text)
    separator = beside[1] or beside[2] if beside else ","
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return [[_text(cell) for cell in cells] for cells in lines]


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():  # a spreadsheet holds 7 as 7.0
        cell = int(cell)
    return re.sub("[\0\ufeff\u200b]", "", str(cell)).strip()


def _check_headings(table: Path, headings: list[str]) -> None:
    """A mistyped `subject` or `dark` would silently change the study, so near misses are refused."""
    if twice := [column for column in COLUMNS if headings.count(column) > 1]:
        raise HsiError(f"{table} has more than one column named {listing(twice)}. Keep one.")
    absent = [column for column in COLUMNS if column not in headings]
    others = [heading for heading in headings if heading and heading not in COLUMNS]
    for heading in others:
        word = re.sub(r"[\s_-]*(id|path|file|ref|reference)$", "", heading)
        if meant := difflib.get_close_matches(_SYNONYMS.get(word, word), absent, 1, 0.8):
            raise HsiError(
                f"{table} has a column `{heading}` but none named `{meant[0]}`. "
                f"Rename it to `{meant[0]}`, or to something else if that is not what it holds."
            )
    if others:
        log.info(f"{table}: ignoring the columns {listing(others)}")
