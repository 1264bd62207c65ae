"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Cubes = Annotated[
    list[str] | None,
    Argument(
        metavar="[CUBE]...",
        help="Cubes in any format, folders of photos, or study tables. With none, or -, paths are read from stdin.",
    ),
]
Output = Annotated[Path | None, Option("--output", "-o", metavar="PATH", help="The name of the one output.")]
OutDir = Annotated[
    Path | None,
    Option(metavar="FOLDER", envvar="HSITOOL_OUT_DIR", help="The folder for outputs, which are named by their recipe."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Compute the output anew, and replace what is there.")]
Part = Annotated[
    str | None,
    Option(metavar="I/N|slurm", help="Do only the I-th of N parts of the work; slurm reads them from the job array."),
]
Jobs = Annotated[
    int,
    Option("--jobs", "-j", min=1, max=1024, metavar="N", help="Work in N processes, which divide the cores and GPUs."),
]
Axes = Annotated[
    str | None,
    Option(metavar="yxb|byx|ybx", help="The order of rows, columns and bands, where the format leaves it open."),
]
Var = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="The array to read from a file of several. Repeat it to name the mask's too."),
]
Zero = Annotated[str | None, Option(metavar="unlabelled|class", help="What 0 means in the masks.")]
Labels = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="A mask for one image, or a study table. It replaces the labels that the inputs carry."
    ),
]
SubjectFrom = Annotated[
    str | None,
    Option(
        metavar="REGEX",
        help="Find each subject in the file's name, else in its path: the first group, or the whole match.",
    ),
]
AllowMissing = Annotated[
    bool, Option("--allow-missing", help="Go on although some of the study's images did not arrive.")
]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, metavar="N", help="The same seed gives the same result.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="auto takes CUDA where there is one.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Model = Annotated[
    list[str] | None,
    Option(
        metavar="PATH|NAME",
        help="A trained model, or a registered NAME or NAME@VERSION. Repeat it to average several as an ensemble.",
    ),
]
AsIs = Annotated[bool, Option("--as-is", help="Accept cubes that were corrected and filtered by another program.")]
