"""How much of a score is owed to where the test pixels lie."""

from collections import Counter

import numpy as np

from hsitool.algorithms.splits import TRAIN, near


def count_leakage(labels: np.ndarray, split: np.ndarray, scored: np.ndarray, radius: int) -> Counter[str]:
    """Count, among the scored pixels of one image:

    `inside`: those within a training patch;
    `guessed`: those that have a training pixel in their image;
    `guessed_right`: those whose label is that of the nearest training pixel.
    """
    training = split == TRAIN
    counts = Counter(inside=int((near(training, radius) & scored).sum()))
    if (known := training & (labels >= 0)).any():
        from scipy.ndimage import distance_transform_edt

        y, x = distance_transform_edt(~known, return_distances=False, return_indices=True)[:, scored]
        counts.update(guessed=len(y), guessed_right=int((labels[y, x] == labels[scored]).sum()))
    return counts
