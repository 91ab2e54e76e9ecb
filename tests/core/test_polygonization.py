import numpy as np
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dmgbench.core.instances import Instances
from dmgbench.core.polygonization import polygonize_instances


def polygonize_labels(labels):
    return polygonize_instances(Instances.from_labels(labels))


def test_l_shape_has_six_vertices():
    (polygon,) = polygonize_labels(np.array([[1, 0], [1, 1]]))

    assert polygon.normalize().wkt == "POLYGON ((0 0, 0 2, 2 2, 2 1, 1 1, 1 0, 0 0))"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(arrays(int, st.tuples(st.integers(1, 6), st.integers(1, 6)), elements=st.integers(0, 3)))
def test_polygon_equals_union_of_pixel_boxes(labels):
    for polygon, label in zip(polygonize_labels(labels), np.unique(labels[labels > 0]), strict=True):
        rows, columns = np.nonzero(labels == label)
        assert polygon.is_valid
        assert polygon.equals(shapely.union_all(shapely.box(columns, rows, columns + 1, rows + 1)))
