import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hsitool.cli import pipe, tables
from hsitool.cli.options import AllowMissing, Json, Labels, Overwrite, Var, Zero
from hsitool.errors import check_choice, listing
from hsitool.progress import log

SCORES = ("count", "overall_accuracy", "average_accuracy", "kappa", "macro_f1", "mean_iou", "auc")


def evaluate(
    predictions: Annotated[
        list[str] | None, Argument(metavar="[PREDICTION]...", help="With none, or -, paths are read from stdin.")
    ] = None,
    labels: Labels = None,
    zero: Zero = None,
    by: Annotated[str | None, Option(metavar="subject", help="Add a row for each subject to the table.")] = None,
    as_json: Json = False,
    allow_missing: AllowMissing = False,
    var: Var = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PATH", help="Also write the scores as zarr.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score predictions on what the model has not seen.

    On an image of the model's patch set that is the test part, and on any other image every labelled pixel. Also
    says how much the split leaks, and what position alone would have scored. Prints tables on a terminal and CSV in
    a pipe.

    \b
    Example:
      hsitool train patches.zarr | hsitool predict | hsitool evaluate --by subject
    """
    check_choice("--by", by, ("subject",))

    from hsitool.steps.evaluate import evaluate

    result = evaluate(
        pipe.gather(predictions),
        labels=labels,
        zero=zero,
        var=tuple(var or ()),
        allow_missing=allow_missing,
        output=output,
        overwrite=overwrite,
    )
    groups = result if isinstance(result, list) else [result]
    if as_json:
        tables.print_json(result)
    else:
        tables.print_tables(*(table for scores in groups for table in _tables(scores, by_subject=bool(by))))
    for scores in groups:
        _warn(scores)


def _tables(scores: dict[str, Any], *, by_subject: bool) -> list[tables.Rows]:
    model = {key: scores[key] for key in ("model", "options", "group", "runs")}
    pooled = model | {key: scores[key] for key in (*SCORES, "unclassified")} | scores["leakage"]
    parts = {"class": scores["classes"]}
    if by_subject:
        parts["subject"] = [{key: subject[key] for key in ("subject", *SCORES)} for subject in scores["subjects"]]
    if sys.stdout.isatty():
        return [[{"score": key.replace("_", " "), "value": value} for key, value in pooled.items()], *parts.values()]
    return [
        [{"scope": "all"} | pooled],
        *([{"scope": scope} | model | row for row in rows] for scope, rows in parts.items()),
    ]


def _warn(scores: dict[str, Any]) -> None:
    leakage = scores["leakage"]
    if leakage["overlap"]:
        log.warning(f"{leakage['overlap']:.1%} of the scored pixels lie inside training patches")
    if leakage["position_only_accuracy"] is not None:
        log.info(f"position alone (the nearest training pixel's label) scores {leakage['position_only_accuracy']:.1%}")
    if leakage["shared_subjects"]:
        log.warning(f"these subjects are on both sides of the split: {listing(leakage['shared_subjects'])}")
    if scores["unclassified"]:
        log.warning(f"{scores['unclassified']:,} test pixels have no valid band, and are left out")
