"""The last post-processing step of the second place solution: per-building majority smoothing."""

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Damage, Mask
from dmgbench.core.instances import Instances

from ..instances import label_connected_components

MARKER_THRESHOLD = 0.8  # building probability above which a pixel is a watershed marker
MAJORITY_FRACTION = 0.6


def smooth_damage_classes(
    damage_mask: Mask,
    uncertain_mask: NDArray[np.bool_],
    building_probabilities: NDArray[np.float64],
    building_mask: NDArray[np.bool_],
) -> Mask:
    """Assign each building's majority class to its uncertain pixels.

    Buildings are watershed regions. Those with a hole, or with no class above `MAJORITY_FRACTION`, are unchanged.

    Args:
        damage_mask: Damage class of each pixel.
        uncertain_mask: Pixels whose class may be replaced.
        building_probabilities: Building probabilities, which define the watershed markers.
        building_mask: Pixels that belong to a building.

    Returns:
        The smoothed damage mask.
    """
    # The original's elevation is int(1 - probability), which is 1 where the probability is 0, and 0 elsewhere.
    instances = Instances.from_labels(
        compute_watershed(
            label_connected_components(building_probabilities > MARKER_THRESHOLD),
            building_mask,
            barrier_mask=building_probabilities == 0,
        )
    )
    class_counts = instances.compute_histograms(damage_mask, len(Damage))
    areas_px = class_counts.sum(1)
    has_majority = class_counts.max(1) > MAJORITY_FRACTION * areas_px
    has_majority[-1:] = False  # reproduces an off-by-one error in the original's loop
    pixels_by_building = np.split(instances.pixels[instances.ids.argsort(kind="stable")], areas_px.cumsum())
    for index in np.flatnonzero(has_majority):
        has_majority[index] = not has_hole(*np.divmod(pixels_by_building[index], damage_mask.shape[1]))
    majority_mask = instances.rasterize_values(class_counts.argmax(1) * has_majority)
    return np.where(uncertain_mask & (majority_mask > 0), majority_mask, damage_mask)


def compute_watershed(
    markers: NDArray[np.int32], mask: NDArray[np.bool_], barrier_mask: NDArray[np.bool_]
) -> NDArray[np.int32]:
    """Compute a 4-connected watershed on two elevation levels, by breadth-first search.

    Args:
        markers: Initial labels, with 0 for unlabeled pixels.
        mask: Pixels that may be labeled.
        barrier_mask: Pixels of the higher level, from which labels propagate last.

    Returns:
        The label that reaches each pixel first, or 0 if none does.
    """
    padded_markers = np.pad(markers, 1)
    labels, is_unlabeled = padded_markers.ravel(), np.pad(mask & (markers == 0), 1).ravel()
    neighbor_offsets = np.array([-padded_markers.shape[1], -1, 1, padded_markers.shape[1]])
    frontier_indices = np.flatnonzero(labels)
    for is_deferred in (np.pad(barrier_mask, 1).ravel(), np.zeros_like(is_unlabeled)):
        deferred_indices = [frontier_indices[:0]]
        while frontier_indices.size:
            neighbor_indices = (frontier_indices[:, None] + neighbor_offsets).ravel()
            candidate_indices = np.flatnonzero(is_unlabeled[neighbor_indices])
            selected_indices = np.sort(
                candidate_indices[np.unique(neighbor_indices[candidate_indices], return_index=True)[1]]
            )
            labeled_indices = neighbor_indices[selected_indices]
            labels[labeled_indices], is_unlabeled[labeled_indices] = (
                labels[frontier_indices[selected_indices // len(neighbor_offsets)]],
                False,
            )
            deferred_indices.append(labeled_indices[is_deferred[labeled_indices]])
            frontier_indices = labeled_indices[~is_deferred[labeled_indices]]
        frontier_indices = np.concatenate(deferred_indices)
    return labels.reshape(padded_markers.shape)[1:-1, 1:-1]


def has_hole(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> bool:
    """Check for a hole as scikit-image did in 2019, with an 8-connected background.

    Args:
        rows: Row indices of the building's pixels.
        columns: Column indices of the same pixels.

    Returns:
        True if the building encloses a background region.
    """
    background_mask = np.ones((np.ptp(rows) + 3, np.ptp(columns) + 3), np.uint8)
    background_mask[rows - rows.min() + 1, columns - columns.min() + 1] = 0
    # The building and its exterior have one label each, so any additional label is a hole.
    return cv2.connectedComponents(background_mask, connectivity=8)[0] > 2
