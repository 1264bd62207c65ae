from typing import Annotated

from typer import Option

from hsitool.cli import pipe
from hsitool.cli.options import Axes, Cubes, OutDir, Output, Overwrite, Var, Zero


def denoise(
    cubes: Cubes = None,
    method: Annotated[str, Option(metavar="median", help="The filter.")] = "median",
    size: Annotated[int, Option(metavar="N", help="The side of the filter's window: an odd number from 3 to 31.")] = 3,
    axes: Axes = None,
    var: Var = None,
    zero: Zero = None,
    output: Output = None,
    out_dir: OutDir = None,
    overwrite: Overwrite = False,
) -> None:
    """Remove sensor noise from cubes.

    Takes the median around each pixel in each band, with the edges replicated. NaN stays NaN and does not spread.

    \b
    Example:
      hsitool correct scan.hdr blank.hdr | hsitool denoise
    """
    from hsitool.steps.denoise import denoise

    pipe.each_source(
        cubes,
        lambda source: denoise(source, method=method, size=size, output=output, out_dir=out_dir, overwrite=overwrite),
        output,
        axes=axes,
        var=var,
        zero=zero,
    )
