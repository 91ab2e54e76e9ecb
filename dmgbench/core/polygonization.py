"""Run-length encoding and polygonization of building instances."""

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.instances import Instances


@dataclass(frozen=True)
class PixelRuns:
    """Row-wise run-length encoding of `Instances`.

    Attributes:
        starts: The flat pixel index at which each run starts.
        lengths: The length of each run, in pixels.
        ids: The building ID of each run.
    """

    starts: NDArray[np.intp]
    lengths: NDArray[np.intp]
    ids: NDArray[np.intp]

    @classmethod
    def from_instances(cls, instances: Instances) -> "PixelRuns":
        """Encode building instances as runs.

        Args:
            instances: Building pixel indices and IDs to encode.

        Returns:
            The runs. No run spans more than one row or building.
        """
        is_break = (np.diff(instances.pixels, prepend=-2) != 1) | (np.diff(instances.ids, prepend=-1) != 0)
        width = instances.shape[1]
        start_indices = np.flatnonzero(is_break | (instances.pixels // width * width == instances.pixels))
        return cls(
            instances.pixels[start_indices], np.diff(start_indices, append=len(is_break)), instances.ids[start_indices]
        )

    def to_instances(self, shape: tuple[int, ...], instance_count: int) -> Instances:
        """Decode the runs.

        Args:
            shape: The (height, width) that the flat indices in `starts` refer to.
            instance_count: The number of buildings.

        Returns:
            The building instances.
        """
        return Instances(
            shape, instance_count, concatenate_ranges(self.starts, self.lengths), np.repeat(self.ids, self.lengths)
        )


def concatenate_ranges(starts: NDArray[np.intp], lengths: NDArray[np.intp]) -> NDArray[np.intp]:
    """Concatenate integer ranges without a Python loop.

    Args:
        starts: The first value of each range.
        lengths: The length of each range.

    Returns:
        The concatenation of `arange(start, start + length)` for every range.
    """
    indices = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    indices += np.arange(len(indices))
    return indices


def polygonize_instances(instances: Instances) -> NDArray[np.object_]:
    """Trace the boundary of each building along its pixel edges.

    Args:
        instances: Building pixel indices and IDs to polygonize.

    Returns:
        One valid polygonal geometry for each building, where x is the column and y is the row.
    """
    runs, shape, instance_count = PixelRuns.from_instances(instances), instances.shape, instances.count
    polygons = np.full(instance_count, None, object)
    if not instance_count:
        return polygons
    y_count, x_count = shape[0] + 1, shape[1] + 1
    rows, start_columns = np.divmod(runs.starts, shape[1])
    # The boundary goes up the left end of each run and down its right end. Collinear edges form one segment.
    run_end_keys = (runs.ids * x_count + np.stack([start_columns, start_columns + runs.lengths])) * 2 + [[0], [1]]
    edge_keys = np.sort(run_end_keys * y_count + rows, axis=None)
    segment_starts = np.flatnonzero(np.diff(edge_keys, prepend=-2) != 1)
    building_ids, x, is_downward, top_y = np.unravel_index(
        edge_keys[segment_starts], (instance_count, x_count, 2, y_count)
    )
    bottom_y = top_y + np.diff(segment_starts, append=len(edge_keys))
    start_y, stop_y = np.where(is_downward, top_y, bottom_y), np.where(is_downward, bottom_y, top_y)

    # On each horizontal grid line, the nth segment that stops there connects to the nth that starts there.
    start_keys, stop_keys = ((building_ids * y_count + y) * x_count + x for y in (start_y, stop_y))
    next_indices = np.empty_like(building_ids)
    next_indices[np.argsort(stop_keys)] = np.argsort(start_keys)
    head_distances, is_complex = _traverse_rings(next_indices, building_ids, instance_count)
    corner_keys = np.sort(np.concatenate([start_keys, stop_keys]))
    is_complex[corner_keys[1:][np.diff(corner_keys) == 0] // (y_count * x_count)] = True  # self-touching boundary
    segment_order = np.lexsort((-head_distances, building_ids))
    sorted_ids = building_ids[
        segment_order
    ]  # a separate statement: mypy takes exponential time on nested NumPy indexing
    is_simple_ring = ~is_complex[sorted_ids]
    segment_order, sorted_ids = segment_order[is_simple_ring], sorted_ids[is_simple_ring]
    if segment_order.size:
        points = np.column_stack([x, start_y, x, stop_y])[segment_order].reshape(-1, 2)
        rings = shapely.linearrings(points, indices=(np.cumsum(~is_complex) - 1)[sorted_ids].repeat(2))
        polygons[~is_complex] = shapely.polygons(rings)

    polygons[is_complex] = _polygonize_by_union(runs, is_complex, shape[1])
    return polygons


def _traverse_rings(
    next_indices: NDArray[np.intp], building_ids: NDArray[np.intp], building_count: int
) -> tuple[NDArray, NDArray[np.bool_]]:
    """Return each segment's distance to its building's first segment, and which buildings have several rings."""
    head_indices = np.flatnonzero(np.diff(building_ids, prepend=-1))
    head_distances = np.ones_like(building_ids)
    next_indices[head_indices], head_distances[head_indices] = head_indices, 0
    for _ in range(
        int(np.bincount(building_ids).max()).bit_length()
    ):  # pointer jumping: each iteration doubles the step
        head_distances, next_indices = head_distances + head_distances[next_indices], next_indices[next_indices]

    is_complex = np.zeros(building_count, bool)
    is_on_other_ring = next_indices != head_indices[building_ids]
    is_complex[building_ids[is_on_other_ring]] = True  # the polygon has a hole or several parts
    return head_distances, is_complex


def _polygonize_by_union(runs: PixelRuns, is_selected: NDArray[np.bool_], width: int) -> list[shapely.Geometry]:
    """Polygonize the selected buildings as unions of their runs. This is the fallback for non-simple boundaries."""
    run_indices = np.flatnonzero(is_selected[runs.ids])
    run_indices = run_indices[np.argsort(runs.ids[run_indices], kind="stable")]
    rows, start_columns = np.divmod(runs.starts[run_indices], width)
    boxes = shapely.box(start_columns, rows, start_columns + runs.lengths[run_indices], rows + 1)
    boxes_by_building = np.split(boxes, np.flatnonzero(np.diff(runs.ids[run_indices], prepend=-1)))[1:]
    return [shapely.union_all(building_boxes).simplify(0) for building_boxes in boxes_by_building]
