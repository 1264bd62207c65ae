"""How a stage tells the next that it works on a `--part`.

That one must not divide the part again, take an empty part for a failure, or take a part for the whole study. Stdout
carries only paths, so the marks are permission bits of the pipe itself, which Linux lets either end set and read.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from hsitool.allocation import Part

_DIVIDED, _FIRST, _LAST = stat.S_IXUSR, stat.S_IXGRP, stat.S_IXOTH
_ALL = _DIVIDED | _FIRST | _LAST


def _is_pipe(descriptor: int) -> bool:
    """A named one is the user's file."""
    with suppress(OSError):
        return str(Path(f"/proc/self/fd/{descriptor}").readlink()).startswith("pipe:")
    return False


def of(part: Part) -> int:
    return 0 if part.parts == 1 else _DIVIDED | _FIRST * (part.number == 1) | _LAST * (part.number == part.parts)


def received() -> int:
    """They are there by the first line of stdin, or by its end."""
    return os.fstat(0).st_mode & _ALL if _is_pipe(0) else 0


def send(marks: int) -> None:
    if marks and _is_pipe(1):
        with suppress(OSError):
            os.fchmod(1, os.fstat(1).st_mode | marks)


def stdin_is_a_part() -> bool:
    """A loop over all the parts, into one pipe, leaves the marks of the first and the last."""
    return received() not in (0, _ALL)
