"""Lists of wavelengths."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hsitool.errors import HsiError, reading
from hsitool.stores.store import PathLike

Wavelengths = PathLike | Sequence[float]

_NUMBER = r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+"


def in_nanometres(values: Sequence[float]) -> list[float]:
    """No camera works below 100 nm or above 100 µm, so the size of the numbers tells the two units apart."""
    factor = 1000 if max(values) < 100 else 1
    return [round(float(value) * factor, 6) for value in values]


def wavelengths_file(given: Wavelengths | None) -> Path | None:
    is_file = isinstance(given, os.PathLike) or (isinstance(given, str) and not re.fullmatch(r"[\d\s.,;]+", given))
    return Path(str(given)) if is_file else None


def read_wavelengths(given: Wavelengths) -> list[float]:
    """From numbers, a text like `450,500,550`, an `.npy`, or a text file with or without a heading."""
    if not isinstance(given, str | os.PathLike):
        return in_nanometres(given)
    text = str(given)
    if file := wavelengths_file(given):
        if not file.is_file():
            raise HsiError(f"--wavelengths {given} is neither a file nor a list like 450,500,550.")
        with reading(file):
            text = (
                " ".join(map(str, np.load(file).ravel()))
                if file.suffix == ".npy"
                else file.read_text("utf-8-sig", "replace")
            )
    lines = [line for line in text.splitlines() if re.match(r"[\s\"\[]*[\d.]", line)]
    if "\0" in text or not (values := [float(number) for number in re.findall(_NUMBER, " ".join(lines))]):
        raise HsiError(f"{given} is not a list of wavelengths. Give a text file or .npy with one number a band.")
    return in_nanometres(values)
