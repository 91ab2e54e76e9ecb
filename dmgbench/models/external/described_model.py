"""Framework-independent base class for networks configured by a `Description`."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.prediction import Prediction
from dmgbench.core.windows import Window, stitch_predictions
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.external.description import Description
from dmgbench.models.external.outputs import OutputReader, infer_crop_px
from dmgbench.models.external.settings import parse_training_data

CROP_PROBE_SIDE_PX = 256


@dataclass(frozen=True)
class PatchBatch:
    """A batch split into patches that run one at a time, because many exported files fix the batch size at 1."""

    shape: tuple[int, int]
    spans: list[tuple[slice, slice]]  # row and column ranges of each output patch; inputs overlap if `crop_px` > 0
    pairs: list[list[Any]]  # for each pair and span, the network's arguments or its outputs


class DescribedModel(DamageModel):
    """A model whose input and output format is defined by a `Description`.

    Subclasses set `card` and implement `upload_images`, `run_network` and `download_output`.

    Attributes:
        crop_px: The number of pixels that the network crops from each side of the input.
    """

    def apply_description(self, description: Description, source: str) -> None:
        """Configure preprocessing and postprocessing.

        Args:
            description: Input and output format of the network.
            source: File path or callable reference, for error messages.

        Raises:
            DmgbenchError: If `description.trained_on` lists an unknown event.
        """
        self.description, self.source = description, source
        self.reader = OutputReader(description, source)
        self.votes, self.trained_on = description.vote, parse_training_data(description.trained_on)
        self.multiple = description.size or description.multiple
        self.window = max(description.window, self.multiple)
        self._set_crop(description.crop or 0)
        # (pixel / divide_by - mean) / std, as one division and one subtraction
        self.divisor = np.multiply(description.std, description.divide_by, dtype=np.float32).reshape(3, 1, 1)
        self.offset = np.divide(description.mean, description.std, dtype=np.float32).reshape(3, 1, 1)

    @abstractmethod
    def upload_images(self, images: Sequence[Image]) -> Any:
        """Normalize images and copy them to the device as one network argument.

        Args:
            images: One or two uint8 images, (height, width, 3).

        Returns:
            A tensor of shape (1, channels, height, width), with the images stacked along the channel axis.
        """

    @abstractmethod
    def run_network(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Run one forward pass.

        Args:
            arguments: Output of `build_arguments`.

        Returns:
            The output tensors, on the device.
        """

    def download_output(self, output: Any) -> NDArray[Any]:
        """Copy a network output to the host.

        Args:
            output: One tensor returned by `run_network`.

        Returns:
            The tensor as a NumPy array.
        """
        return np.asarray(output)

    def build_arguments(self, pre: Image, post: Image) -> list[Any]:
        """Convert one pair to the network's arguments.

        Args:
            pre: Pre image, RGB uint8, (height, width, 3).
            post: Post image in the same format.

        Returns:
            Two 3-channel tensors or one 6-channel tensor, as the description specifies.
        """
        if self.description.colours == "bgr":
            pre, post = pre[..., ::-1], post[..., ::-1]
        image_groups = [[pre], [post]] if self.description.inputs == "two-images" else [[pre, post]]
        return [self.upload_images(image_group) for image_group in image_groups]

    def build_example_arguments(self, height: int, width: int | None = None) -> list[Any]:
        """Build the network's arguments for a zero-filled image pair.

        Args:
            height: Minimum output height, unless the network has a fixed input size.
            width: Minimum output width. None means `height`.

        Returns:
            Tensors in the format of `build_arguments`.
        """
        blank_image = np.zeros((*map(self._compute_input_side, (height, width or height)), 3), np.uint8)
        return self.build_arguments(blank_image, blank_image)

    def measure_output_shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of each output for a zero-filled image pair of `CROP_PROBE_SIDE_PX`."""
        with self.translate_network_errors():
            return [
                self.download_output(output).shape
                for output in self.run_network(self.build_example_arguments(CROP_PROBE_SIDE_PX))
            ]

    def detect_crop(self) -> None:
        """Set `crop_px` from the size of the damage output, unless the description sets `crop` or `upsample`."""
        if self.description.crop is not None or self.description.upsample:
            return
        # A network may fail on the probe input but accept the job's images. If not, inference reports the error.
        with suppress(DmgbenchError):
            shapes_by_role = dict(zip(self.description.outputs, self.measure_output_shapes(), strict=False))
            if len(damage_shape := shapes_by_role.get("damage", ())) > 2:
                self._set_crop(infer_crop_px(damage_shape[-2:], (self._compute_input_side(CROP_PROBE_SIDE_PX),) * 2))

    def _set_crop(self, crop_px: int) -> None:
        self.crop_px = crop_px
        if crop_px:
            self.multiple = 1  # `prepare` pads, because the border changes the required size

    def _compute_input_side(self, output_side_px: int) -> int:
        """Return the network's fixed input side, or else the smallest one whose output has `output_side_px` pixels."""
        size_multiple = self.description.multiple
        return self.description.size or -(-(output_side_px + 2 * self.crop_px) // size_multiple) * size_multiple

    def prepare(self, pre: Image, post: Image) -> PatchBatch:
        height, width = pre.shape[1:3]
        border_px = self.crop_px
        row_slices, column_slices = (
            _split_axis(side_px, self._compute_input_side(side_px) - 2 * border_px) for side_px in (height, width)
        )
        padding = (
            (border_px, row_slices[-1].stop - height + border_px),
            (border_px, column_slices[-1].stop - width + border_px),
        )
        if np.any(padding):
            pre, post = (np.pad(images, ((0, 0), *padding, (0, 0)), "symmetric") for images in (pre, post))
        spans = [(row_slice, column_slice) for row_slice in row_slices for column_slice in column_slices]
        input_spans = [
            tuple(slice(axis_slice.start, axis_slice.stop + 2 * border_px) for axis_slice in span) for span in spans
        ]
        arguments_by_pair = [
            [self.build_arguments(pre_image[span], post_image[span]) for span in input_spans]
            for pre_image, post_image in zip(pre, post, strict=True)
        ]
        return PatchBatch((height, width), spans, arguments_by_pair)

    def forward(self, inputs: PatchBatch) -> PatchBatch:
        with self.translate_network_errors():
            return PatchBatch(
                inputs.shape,
                inputs.spans,
                [list(map(self.run_network, patch_arguments)) for patch_arguments in inputs.pairs],
            )

    def decide(self, scores: PatchBatch) -> list[Prediction]:
        covered_shape = [axis_slice.stop for axis_slice in scores.spans[-1]]
        image_bounds = [slice(0, side_px) for side_px in scores.shape]
        return [
            stitch_predictions(map(self._decode_patch, scores.spans, patch_outputs), *covered_shape).crop(*image_bounds)
            for patch_outputs in scores.pairs
        ]

    def translate_network_errors(self) -> Any:
        """Return a context manager that converts the network's exceptions to `DmgbenchError`."""
        return translate_errors(
            f"{self.source} failed",
            "Check `inputs`, `multiple` and `size` in its TOML file"
            + ("" if self.card.precision == "fp32" else ", or try --precision fp32"),
        )

    def _decode_patch(self, span: tuple[slice, slice], outputs: Sequence[Any]) -> tuple[Window, Prediction]:
        shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in span)
        return Window(span, span), self.reader.read([self.download_output(output) for output in outputs], shape)


def _split_axis(length_px: int, step_px: int) -> list[slice]:
    return [slice(start, start + step_px) for start in range(0, length_px, step_px)]


@contextmanager
def translate_errors(failure_summary: str, hint: str) -> Iterator[None]:
    """Convert any exception or `SystemExit` raised by external code to `DmgbenchError`.

    The end of the original message is kept, because TorchScript puts the cause on the last line of a long message.

    Args:
        failure_summary: Start of the error message, which states what failed.
        hint: Suggested fix, without a final period.

    Raises:
        DmgbenchError: If the body of the context raises.
    """
    try:
        yield
    except DmgbenchError:
        raise
    except SystemExit as error:
        raise DmgbenchError(
            f"{failure_summary}: it called exit({error.code!r}). Put script-level code, such as parse_args(), "
            'under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[-300:].rstrip(".")
        raise DmgbenchError(f"{failure_summary} ({type(error).__name__}: {cause}). {hint}.") from error
