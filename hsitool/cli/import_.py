from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from hsitool.cli import pipe
from hsitool.cli.options import Axes, Cubes, Jobs, OutDir, Output, Overwrite, Part, SubjectFrom, Var, Zero
from hsitool.errors import UsageError


def import_(
    cubes: Cubes = None,
    labels: Annotated[
        Path | None,
        Option(metavar="FILE|ARRAY", help="The mask of one image, or the array of classes or masks in an .npz."),
    ] = None,
    zero: Zero = None,
    subject: Annotated[
        str | None, Option(metavar="ID|ARRAY", help="The patient whom these images are of, or their array in an .npz.")
    ] = None,
    subject_from: SubjectFrom = None,
    wavelengths: Annotated[
        str | None, Option(metavar="FILE|LIST", help="One wavelength a band, in nm: a text file, or 450,500,550.")
    ] = None,
    pixel_size: Annotated[
        float | None, Option(min=1e-6, max=1e12, metavar="UM", help="The side of a pixel, in µm.")
    ] = None,
    axes: Axes = None,
    var: Var = None,
    part: Part = None,
    jobs: Jobs = 1,
    output: Output = None,
    out_dir: OutDir = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert cubes to zarr, with their labels and subjects.

    Reads ENVI, zarr, MATLAB, NumPy, TIFF and pictures. A study table (CSV or xlsx) has the column image, and any of
    blank, dark, labels, class, subject and split. Other commands read the same sources: import is for attaching
    things, and for converting once.

    Class folders of photos, a table of photos with classes, or an .npz of many pictures become one stack. A photo that
    cannot be read is left out and named, and the command fails, but the stack of the others is kept.

    \b
    Examples:
      hsitool import study.csv
      hsitool import scan.hdr --labels scan.png --subject 007
      hsitool import photos/ --subject-from 'patient(\\d+)'
      hsitool import tiles.npz --labels cell_type --subject patient
    """
    from hsitool.formats.sources import sources
    from hsitool.steps.import_cube import import_cube

    if labels and (labels.suffix or labels.exists()):  # the name of an array serves any number of files
        cubes = pipe.gather(cubes)
        if sum(len(sources(path)) for path in cubes) > 1:
            raise UsageError("--labels is the mask of one image. For several, use a study table's `labels` column.")
    pipe.each_source(
        cubes,
        partial(import_cube, output=output, out_dir=out_dir, overwrite=overwrite),
        output,
        part,
        jobs,
        labels=labels,
        zero=zero,
        subject=subject,
        subject_from=subject_from,
        wavelengths=wavelengths,
        pixel_size_um=pixel_size,
        axes=axes,
        var=var,
    )
