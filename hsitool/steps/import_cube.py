"""Convert a source to a cube or stack store, once."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from hsitool.formats.sources import REFERENCES, Source, as_given, as_source
from hsitool.steps.rewrite import rewrite
from hsitool.stores.cube import Cube, Edit, write_cube
from hsitool.stores.outputs import Recipe, Where, make
from hsitool.stores.store import PathLike, peek


def import_cube(source: Source | PathLike, **where: Unpack[Where]) -> Path:
    """Store a source with its labels, subject and wavelengths.

    A blank or dark frame that its table names becomes a store of its own, which all its cubes share.
    """
    source = as_source(source)
    return import_opened(source, source.open(), **where)


def import_opened(source: Source, cube: Cube, **where: Unpack[Where]) -> Path:
    references = {
        key: source.open_reference(cube.facts.links[key], cube) for key in REFERENCES if key in cube.facts.links
    }
    links = cube.facts.links | {key: _share(reference, beside(where)) for key, reference in references.items()}
    cube = replace(cube, facts=replace(cube.facts, links=links))
    recipe = Recipe("import", 1, [cube, *references.values()], {}, as_given([(source, cube)], source.flags))
    return rewrite(recipe, cube, **where)


def beside(where: Where) -> PathLike | None:
    """The folder for what an output needs."""
    return Path(output).parent if (output := where.get("output")) else where.get("out_dir")


def _share(reference: Cube, out_dir: PathLike | None) -> Path:
    if peek(reference.path):
        return reference.path
    recipe = Recipe("reference", 1, [reference], {})
    return make(
        recipe,
        reference.facts.name,
        lambda folder: write_cube(folder, recipe, Edit(reference)),
        quiet=True,
        out_dir=out_dir,
    )
