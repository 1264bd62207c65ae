"""Classification scores, gathered block by block in bounded memory. What is undefined is None."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_HALF = np.float32(0.5).view(np.uint32)
_MOST_RANKS = 1 << 18


class Ranking:
    """One class's positives and negatives at each probability, for the area under the ROC curve.

    Exact up to 262,144 distinct probabilities. Past that neighbours merge into ties, as few as will do.
    """

    def __init__(self) -> None:
        self.keys: np.ndarray = np.zeros(0, np.uint32)  # rank, then one bit for "positive"
        self.counts: np.ndarray = np.zeros(0)
        self.dropped_bits = 0

    def add(self, probability: np.ndarray, positive: np.ndarray) -> None:
        # A float's bits sort as it does. Mirrored about 0.5, they are as fine near 1 as near 0.
        bits = np.minimum(probability, 1 - probability).clip(0).view(np.uint32)
        rank = np.where(probability < 0.5, bits, 2 * _HALF - bits)
        self._join(*np.unique(rank >> self.dropped_bits << 1 | positive, return_counts=True), self.dropped_bits)

    def merge(self, other: "Ranking") -> None:
        self._join(other.keys, other.counts, other.dropped_bits)

    def _join(self, keys: np.ndarray, counts: np.ndarray, dropped_bits: int) -> None:
        common = max(self.dropped_bits, dropped_bits)
        keys = np.concatenate([_coarser(self.keys, common - self.dropped_bits), _coarser(keys, common - dropped_bits)])
        order = np.argsort(keys, kind="stable")
        keys, counts = keys[order], np.concatenate([self.counts, counts])[order]
        while np.count_nonzero(np.diff(keys >> 1)) >= _MOST_RANKS:
            keys, common = _coarser(keys, 1), common + 1
        self.keys, position = np.unique(keys, return_inverse=True)
        self.counts, self.dropped_bits = np.bincount(position, counts, len(self.keys)), common

    def auc(self) -> float | None:
        _, rank = np.unique(self.keys >> 1, return_inverse=True)
        positives = np.bincount(rank, self.counts * (self.keys & 1))
        negatives = np.bincount(rank, self.counts) - positives
        return ratio((positives * (negatives.cumsum() - negatives / 2)).sum(), positives.sum() * negatives.sum())


def _coarser(keys: np.ndarray, bits: int) -> np.ndarray:
    return keys >> (bits + 1) << 1 | keys & 1


class Tally:
    """Everything needed to score some pixels."""

    def __init__(self) -> None:
        self.pairs: Counter[tuple[int, int]] = Counter()  # (true id, predicted id)
        self.rankings: defaultdict[int, Ranking] = defaultdict(Ranking)

    def add(self, truth: np.ndarray, probabilities: np.ndarray, classes: Sequence[int]) -> None:
        """Count pixels, given their true ids (n) and float32 probabilities (class, n) in the order of `classes`."""
        keys, counts = np.unique(truth.astype(np.int64) * len(classes) + probabilities.argmax(0), return_counts=True)
        for key, count in zip(keys.tolist(), counts.tolist(), strict=True):
            self.pairs[key // len(classes), classes[key % len(classes)]] += count
        for class_id, probability in zip(classes, probabilities, strict=True):
            self.rankings[class_id].add(probability, truth == class_id)

    def merge(self, other: "Tally") -> None:
        self.pairs.update(other.pairs)
        for class_id, ranking in other.rankings.items():
            self.rankings[class_id].merge(ranking)

    def scores(self, names: Mapping[int, str]) -> dict[str, Any]:
        """Means over classes leave out those for which the score is undefined. Confusion rows are the truth."""
        ids = sorted({*self.rankings, *(class_id for pair in self.pairs for class_id in pair)})
        confusion = [[self.pairs[true, predicted] for predicted in ids] for true in ids]
        # Python's integers, since the square of a large study's pixels overflows 64 bits.
        count = self.pairs.total()
        right = [self.pairs[class_id, class_id] for class_id in ids]
        actual = [sum(row) for row in confusion]
        called = [sum(column) for column in zip(*confusion, strict=True)]
        chance = sum(a * c for a, c in zip(actual, called, strict=True))
        classes: list[dict[str, Any]] = [
            {
                "id": class_id,
                "name": names.get(class_id),
                "count": a,
                "precision": ratio(hits, c),
                "sensitivity": ratio(hits, a),
                "specificity": ratio(count - a - c + hits, count - a),
                "f1": ratio(2 * hits, a + c),
                "iou": ratio(hits, a + c - hits),
                "auc": self.rankings[class_id].auc() if class_id in self.rankings else None,
            }
            for class_id, hits, a, c in zip(ids, right, actual, called, strict=True)
        ]
        return {
            "count": count,
            "overall_accuracy": ratio(sum(right), count),
            "average_accuracy": _mean(row["sensitivity"] for row in classes),
            "kappa": ratio(count * sum(right) - chance, count * count - chance),
            "macro_f1": _mean(row["f1"] for row in classes),
            "mean_iou": _mean(row["iou"] for row in classes),
            "auc": classes[1]["auc"] if len(ids) == 2 else _mean(row["auc"] for row in classes),
            "confusion": confusion,
            "classes": classes,
        }


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return ratio(sum(defined), len(defined))
