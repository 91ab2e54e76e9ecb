"""Linear contrast stretch from any bit depth to the 8-bit range of the training data."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image
from dmgbench.core.identity import IdentityText, serialize_record

TARGET_LOW, TARGET_HIGH = 10, 220  # approximate 1st and 99th percentiles of xBD images


@dataclass(frozen=True)
class Stretch:
    """A linear transform per band. Fit it once per image or scene, so that all windows are consistent."""

    gain: tuple[float, ...] = (1, 1, 1)
    offset: tuple[float, ...] = (0, 0, 0)

    @property
    def identity(self) -> IdentityText:
        return serialize_record("Stretch", {"gain": self.gain, "offset": self.offset})

    @classmethod
    def fit(cls, samples: NDArray[Any]) -> "Stretch":
        """Fit a stretch to sampled pixels.

        Args:
            samples: Valid RGB pixels, of shape (count, 3).

        Returns:
            A transform that exactly recovers 8-bit values stored in a wider type, or else a percentile stretch.
        """
        max_value = float(samples.max(initial=0))
        rounded_samples = np.rint(samples)
        if samples.dtype.kind == "f" and max_value <= 1:
            if np.allclose(samples * 255, np.rint(samples * 255), rtol=0, atol=0.01):
                return cls((255,) * 3)
        elif max_value <= 255 and (
            max_value > 100 or np.array_equal(samples, rounded_samples)
        ):  # percent reflectance, in contrast, is non-integer and at most 100
            return cls()
        elif (
            quantization_step := int(np.gcd.reduce(rounded_samples.astype(np.int64), axis=None))
        ) and max_value <= 255 * quantization_step > 255:
            return cls((1 / quantization_step,) * 3)
        unsaturated_samples = samples[(samples < max_value).any(1)]  # excludes glare and white fill
        low_percentiles, high_percentiles = np.percentile(
            unsaturated_samples if len(unsaturated_samples) else samples, (1, 99), axis=0
        )
        gain = (TARGET_HIGH - TARGET_LOW) / np.maximum(
            high_percentiles - low_percentiles, max(high_percentiles.max(), 1e-6) / 255
        )
        return cls(tuple(gain.tolist()), tuple((TARGET_LOW - gain * low_percentiles).tolist()))

    def apply(self, pixels: NDArray[Any]) -> Image:
        """Apply the stretch.

        Args:
            pixels: RGB pixels of any numeric type, with bands on the last axis.

        Returns:
            A uint8 array of the same shape.
        """
        transform_matrix = np.column_stack([np.diag(self.gain), self.offset]).astype(np.float64)
        pixel_rows = pixels.reshape(len(pixels), -1, 3)
        if pixel_rows.dtype == np.uint16:
            scaled_pixels = cv2.transform(pixel_rows, transform_matrix)
        else:
            scaled_pixels = np.fmax(cv2.transform(pixel_rows.astype(np.float32, copy=False), transform_matrix), 0).clip(
                max=255
            )
        return np.asarray(cv2.convertScaleAbs(scaled_pixels), np.uint8).reshape(pixels.shape)
