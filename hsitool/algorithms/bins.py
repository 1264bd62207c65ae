"""Ranges of numbers with round ends. Decimals, so that 0.3 falls in the range that starts at 0.3."""

import bisect
import math
from collections.abc import Collection, Sequence
from decimal import Decimal


def plain(number: Decimal) -> str:
    return f"{number.normalize() + 0:f}"


def round_width(numbers: Sequence[Decimal]) -> Decimal:
    """The smallest of 1, 2, 5, 10, … or their tenths of which five cover the middle 90% of the numbers."""
    ordered, tail = sorted(numbers), len(numbers) // 20
    fifth = (ordered[-1 - tail] - ordered[tail] or ordered[-1] - ordered[0] or Decimal(5)) / 5
    widths = (Decimal(step).scaleb(fifth.adjusted()) for step in (1, 2, 5, 10))
    width = next(width for width in widths if width >= fifth)
    return max(width, Decimal(1)) if _are_whole(numbers) else width


def ranges(numbers: Collection[Decimal], cuts: Decimal | Sequence[Decimal]) -> dict[Decimal, str]:
    """Each number's range: `50..59` among whole numbers, else `1.5..<2`. `cuts` is a width, or ascending edges."""
    is_whole, found = _are_whole([*numbers, *([cuts] if isinstance(cuts, Decimal) else cuts)]), {}
    for number in numbers:
        low: Decimal | None
        high: Decimal | None
        if isinstance(cuts, Decimal):
            low = math.floor(number / cuts) * cuts
            high = low + cuts
        else:
            at = bisect.bisect_right(cuts, number)
            low, high = [None, *cuts, None][at : at + 2]
        first = "" if low is None else plain(low)
        last = "" if high is None else plain(high - 1) if is_whole else f"<{plain(high)}"
        found[number] = first if first == last else f"{first}..{last}"
    return found


def _are_whole(numbers: Collection[Decimal]) -> bool:
    return all(number == number.to_integral_value() for number in numbers)
