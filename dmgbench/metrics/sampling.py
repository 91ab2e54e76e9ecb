"""The random order in which buildings are labeled, and the size of the sample that a set of labels covers."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MIN_SAMPLE_SIZE = 10
SKIP_PENALTY = 9  # a skipped row widens an interval by about as much as nine labels narrow it


def compute_sample_order(building_ids: NDArray[np.integer], seed: int) -> NDArray[np.intp]:
    """Compute the random sampling order of buildings.

    Args:
        building_ids: The building IDs. An ID's sort key depends on neither the other IDs nor the NumPy version.
        seed: The run's `SceneResult.sample_seed`.

    Returns:
        A permutation of the indices into `building_ids`.
    """
    sort_keys = np.random.PCG64(seed).random_raw(int(building_ids.max(initial=0)) + 1)
    return np.argsort(sort_keys[building_ids])


def follows_sample_order(building_indices: NDArray[np.intp], sample_order: NDArray[np.intp]) -> bool:
    """Test whether a sequence of buildings was copied from a sampling order, apart from a few skipped rows.

    Args:
        building_indices: The building indices, in the order of a label file.
        sample_order: The building indices in sampling order.

    Returns:
        True if `building_indices` has at least `MIN_SAMPLE_SIZE` items, mostly consecutive in `sample_order`.
    """
    successor_by_index = dict(pairwise(sample_order.tolist()))
    match_count = sum(
        successor_by_index.get(index) == next_index for index, next_index in pairwise(building_indices.tolist())
    )
    return len(building_indices) >= MIN_SAMPLE_SIZE and match_count > len(building_indices) / 2


def compute_sample_size(is_labeled: NDArray[np.bool_]) -> int:
    """Determine how many leading rows of the sampling order form the random sample.

    The sample extends past a few skipped rows, but not to a distant building that the user selected manually.

    Args:
        is_labeled: Whether each row was labeled as part of the sample, in sampling order.

    Returns:
        The sample size, or 0 if it is below both `MIN_SAMPLE_SIZE` and the row count.
    """
    cumulative_gain = np.cumsum(np.where(is_labeled, 1, -SKIP_PENALTY))
    sample_size = int(np.argmax(np.append(0, cumulative_gain)))
    return sample_size if sample_size >= min(MIN_SAMPLE_SIZE, len(is_labeled)) else 0
