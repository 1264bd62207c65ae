"""What `import`, `denoise` and `select` share: each says how one cube changes, and this writes a cube or a stack."""

from collections.abc import Callable
from pathlib import Path
from typing import Unpack

from hsitool.errors import Incomplete
from hsitool.progress import log
from hsitool.stores.cube import Cube, Edit, write_cube
from hsitool.stores.outputs import Recipe, Where, make
from hsitool.stores.slide import Slide, write_slide
from hsitool.stores.stack import Stack, write_stack
from hsitool.stores.store import peek
from hsitool.threads import serial_blas


def rewrite(recipe: Recipe, cube: Cube, change: Callable[[Cube], Edit] = Edit, **where: Unpack[Where]) -> Path:
    def build(folder: Path) -> None:
        with serial_blas():
            if isinstance(cube, Stack):
                write_stack(folder, recipe, cube, change)
            elif isinstance(cube, Slide) and change is Edit:
                write_slide(folder, recipe, cube)
            else:
                write_cube(folder, recipe, change(cube))

    return check_complete(make(recipe, cube.facts.name, build, **where), cube)


def check_complete(path: Path, cube: Cube) -> Path:
    """Fail if what was made of a stack lost pictures. The store is asked, so a run that skips the work fails too."""
    if isinstance(cube, Stack) and (lost := peek(path)["unreadable"]):
        summary = f"{path.name} lacks {len(lost):,} of the pictures: {' '.join(lost[:3])}"
        summary += " `hsitool info` lists them all." * (len(lost) > 3)
        if len(lost) > len(cube.unreadable):
            raise Incomplete(summary, path)
        log.warning(summary)
    return path
