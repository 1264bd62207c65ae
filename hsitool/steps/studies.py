"""Checks on a study as a whole, for the steps that gather many images."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from hsitool.errors import HsiError, listing
from hsitool.formats.study import Row, read_study
from hsitool.progress import log
from hsitool.stores.facts import Facts


def refuse_missing(problem: str, allow_missing: bool) -> None:
    if not allow_missing:
        raise HsiError(f"{problem}. Run the earlier commands again, or add --allow-missing to go on without.")
    log.warning(problem)


def check_distinct(images: Iterable[Facts]) -> None:
    seen: dict[str | None, Facts] = {}
    for facts in images:
        if facts.fingerprint in seen:
            first = seen[facts.fingerprint]
            raise HsiError(f"{first.original} and {facts.original} are the same image, given twice. Leave one out.")
        seen[facts.fingerprint] = facts


def find_rows(images: Sequence[Facts], table: Path) -> tuple[list[Row], list[Row]]:
    """Each image's row of the table as it now is, and the rows that no image has."""
    rows = read_study(table)
    by_path = {row.image.resolve(): row for row in rows}
    by_cell = {row.cells["image"]: row for row in rows}  # for a study that has moved
    found = []
    for facts in images:
        if not (row := by_path.get(Path(facts.original).resolve()) or by_cell.get(facts.row.get("image", ""))):
            raise HsiError(f"{table} has no row for {facts.original}. Add one, or leave that image out.")
        found.append(row)
    counts = Counter(row.line for row in found)
    if twice := [row.cells["image"] for row in rows if counts[row.line] > 1]:
        raise HsiError(f"several inputs were made from {listing(twice)} of {table}. Give one for each row.")
    return found, [row for row in rows if not counts[row.line]]


def check_rows(images: Sequence[Facts], table: Path, allow_missing: bool) -> list[Row]:
    rows, missing = find_rows(images, table)
    if missing:
        names = listing(row.cells["image"] for row in missing)
        refuse_missing(
            f"{len(missing)} of the {len(rows) + len(missing)} rows of {table} did not arrive: {names}", allow_missing
        )
    return rows


def check_tables(images: Iterable[Facts], allow_missing: bool) -> None:
    """A killed stage says nothing, so compare what arrived with its tables, if they are still there."""
    by_table = defaultdict(list)
    for facts in images:
        if (table := facts.links.get("study")) and table.exists():
            by_table[table].append(facts)
    for table, members in by_table.items():
        for facts, row in zip(members, check_rows(members, table, allow_missing), strict=True):
            for column in ("labels", "class", "subject", "split"):
                if facts.row.get(column, "") != row.cells.get(column, ""):
                    raise HsiError(
                        f"the `{column}` of {table} line {row.line} has changed since {facts.name} was read. "
                        f"Add --labels {table} to use the table as it now is."
                    )
