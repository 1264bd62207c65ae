"""Lists of wavelengths."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from hsitool.errors import HsiError
from hsitool.stores.store import PathLike

Wavelengths = PathLike | Sequence[float]

_NUMBER = r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+"


def in_nanometres(values: Sequence[float]) -> list[float]:
    """No camera works below 100 nm or above 100 µm, so the size of the numbers tells the two units apart."""
    factor = 1000 if max(values) < 100 else 1
    return [round(float(value) * factor, 6) for value in values]


def read_wavelengths(given: Wavelengths) -> list[float]:
    """From numbers, a text like `450,500,550`, or a text file of one row or column, with or without a heading."""
    if not isinstance(given, str | os.PathLike):
        return in_nanometres(given)
    text = str(given)
    if not re.fullmatch(r"[\d\s.,;]+", text):
        text = Path(given).read_text("utf-8-sig", "replace")
    lines = [line.strip() for line in text.splitlines() if re.match(r"[\s\"\[]*[\d.]", line)]
    if len(lines) > 1 and all(re.fullmatch(r'"?\d+(,\d+)?"?', line) for line in lines):
        lines = [line.replace(",", ".") for line in lines]  # one column, with decimal commas
    if not (values := [float(number) for number in re.findall(_NUMBER, " ".join(lines))]):
        raise HsiError(f"{given} holds no wavelengths. Give one number a band, in nm.")
    return in_nanometres(values)
