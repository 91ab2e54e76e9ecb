"""Connected-component labeling with the label order of the winners' post-processing."""

import cv2
import numpy as np
from numpy.typing import NDArray


def label_connected_components(mask: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Label 8-connected components in row-major order, which only OpenCV's SAUF algorithm guarantees.

    Args:
        mask: Foreground mask.

    Returns:
        Labels starting at 1, with 0 for the background.
    """
    _, labels = cv2.connectedComponentsWithAlgorithm(mask.astype(np.uint8), 8, cv2.CV_32S, cv2.CCL_SAUF)
    return np.asarray(labels, np.int32)
