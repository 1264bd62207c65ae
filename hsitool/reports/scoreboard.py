"""Scores as tables for people to read, on a terminal and in the report."""

from collections.abc import Iterator, Sequence
from typing import Any

from hsitool.algorithms.metrics import BY_CLASS, OVERALL
from hsitool.algorithms.uncertainty import FEWEST_SUBJECTS
from hsitool.steps.scoring import Scores

Table = tuple[str, list[dict[str, Any]]]  # a title and rows

LISTS = {"image": "images", "subject": "subjects", "run": "each_run"}  # what `--by` takes, to the key of its rows
_HEADINGS = {"macro_f1": "macro F1", "mean_iou": "mean IoU", "auc": "AUC", "f1": "F1", "iou": "IoU"}


def counted(count: int, things: str) -> str:
    return f"{count:,} {things.removesuffix('s') if count == 1 else things}"


def caption(row: Scores) -> str:
    return row["name"] or f"class {row['id']}"


def heading(key: str) -> str:
    return _HEADINGS.get(key, key.replace("_", " "))


def number(key: str, value: float | None, sign: str = "") -> str:
    """Kappa and AUC as they are, and shares in percent."""
    if value is None:
        return "–"
    return f"{value:{sign}.3f}" if key in ("kappa", "auc") else f"{100 * value:{sign}.2f}"


def part(scores: Scores | None, class_id: int | None) -> Scores:
    """The figures of one class, or for None of all. Empty if there are none."""
    if not scores or class_id is None:
        return scores or {}
    return next((row for row in scores["classes"] if row["id"] == class_id), {})


def positive(scores: Scores) -> Scores | None:
    """Of two classes, the one with the higher id."""
    return scores["classes"][1] if len(scores["classes"]) == 2 else None


def spreads(scores: Scores) -> dict[str, Scores]:
    """The means worth showing: of several units, and over subjects only where those are not just the images."""
    over = scores["over"]
    repeated = "images" if scores["subjects_are_known"] else "subjects"
    skipped = repeated if over["images"]["n"] == over["subjects"]["n"] else None
    return {kind: spread for kind, spread in over.items() if spread["n"] > 1 and kind != skipped}


def why_no_interval(groups: Sequence[Scores]) -> str | None:
    if few := [len(scores["subjects"]) for scores in groups if not scores["interval"]]:
        return f"confidence intervals need {FEWEST_SUBJECTS} subjects or more, and this test has {min(few)}"
    return None


def _pooled(scores: Scores, key: str, class_id: int | None = None) -> str:
    return _ranged(key, part(scores, class_id).get(key), scores["interval"] or {}, class_id)


def _ranged(key: str, value: float | None, interval: Scores, class_id: int | None, sign: str = "") -> str:
    low, high = (part(interval.get(end), class_id).get(key) for end in ("low", "high"))
    ends = "" if low is None else f"\n({number(key, low, sign)} to {number(key, high, sign)})"
    return number(key, value, sign) + ends


def _spread(spread: Scores, key: str, class_id: int | None = None) -> str:
    mean, sd = (part(spread[name], class_id).get(key) for name in ("mean", "sd"))
    return number(key, mean) + ("" if sd is None else f" ± {number(key, sd)}")


def _gain(scores: Scores, first: Scores, key: str, class_id: int | None) -> str:
    ours, theirs = part(scores, class_id).get(key), part(first, class_id).get(key)
    gain = None if ours is None or theirs is None else ours - theirs
    return _ranged(key, gain, scores["interval"]["less_first"], class_id, "+")


def comparison(groups: Sequence[Scores]) -> Iterator[Table]:
    """A row for each score of one group, or for each of several groups."""
    first = groups[0]
    row = positive(first)
    # Six columns fit a terminal or a sheet. With two classes, those of a diagnostic test replace the class means.
    keys = ("overall_accuracy", "kappa", "auc") if row and len(groups) > 1 else OVERALL
    columns: dict[str, tuple[str, int | None]] = {heading(key): (key, None) for key in keys}
    if row:
        columns |= {key: (key, row["id"]) for key in ("sensitivity", "specificity", "precision")}
    pooled = "pooled" + " (95% interval)" * any(scores["interval"] for scores in groups)
    if len(groups) == 1:
        rows = [
            {"score": name, pooled: _pooled(first, *figure)}
            | {f"over {over['n']} {kind}": _spread(over, *figure) for kind, over in spreads(first).items()}
            for name, figure in columns.items()
        ]
        yield f"Scores of {first['name']}" + ", pooled and as mean ± SD" * bool(spreads(first)), rows
        return
    rows = [{"model": s["name"]} | {name: _pooled(s, *figure) for name, figure in columns.items()} for s in groups]
    yield f"All test {first['unit']}, {pooled}", rows
    if paired := [scores for scores in groups if "less_first" in (scores["interval"] or {})]:
        rows = [{"model": s["name"]} | {name: _gain(s, first, *f) for name, f in columns.items()} for s in paired]
        yield f"Difference from {first['name']}, with its 95% interval", rows
    for kind in first["over"]:
        if any(kind in spreads(scores) for scores in groups):
            rows = [
                {"model": s["name"], "n": s["over"][kind]["n"]}
                | {name: _spread(s["over"][kind], *figure) for name, figure in columns.items()}
                for s in groups
            ]
            yield f"Mean ± SD over {kind}", rows


def by_class(scores: Scores) -> Table:
    rows = [
        {"class": caption(row), scores["unit"]: f"{row['count']:,}"}
        | {heading(key): _pooled(scores, key, row["id"]) for key in BY_CLASS}
        for row in scores["classes"]
    ]
    return f"{scores['name']}, by class", rows


def about(kind: str, row: Scores) -> Scores:
    """What says which image, subject or run a row is of."""
    return {key: row[key] for key in (kind, "subject", "fold", "seed") if row.get(key) is not None}


def by(kind: str, scores: Scores) -> Table:
    rows = [
        about(kind, row)
        | {scores["unit"]: f"{row['count']:,}"}
        | {heading(key): number(key, row[key]) for key in OVERALL}
        for row in scores[LISTS[kind]]
    ]
    return f"{scores['name']}, by {kind}", rows


def leakage(groups: Sequence[Scores]) -> Table:
    rows = [
        {
            "model": scores["name"],
            "runs": scores["runs"],
            f"scored {groups[0]['unit']}": f"{scores['count']:,}",
            "inside training patches": number("", scores["leakage"]["overlap"]),
            "accuracy of position alone": number("", scores["leakage"]["position_only_accuracy"]),
            "subjects on both sides": scores["leakage"]["shared_subjects"]
            or ("none" if scores["subjects_are_known"] else "unknown"),
        }
        for scores in groups
    ]
    return "Leakage", rows


def units(scores: Scores) -> str:
    said = "Kappa and AUC are at most 1; other scores are in percent."
    if (step := scores["sampled_every"]) > 1:
        said += f" Large slides were scored on a regular sample: as few as one in {step} of their rows and columns."
    row = positive(scores)
    return f"{said} The positive class is {caption(row)}." if row else said
