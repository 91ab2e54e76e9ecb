"""Base class that applies the same inference optimizations to every torch model, so that timings are comparable."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError, OutOfDeviceMemoryError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.prediction import Prediction
from dmgbench.models.damage_model import ArrayAllocator, DamageModel
from dmgbench.models.runtime.batch_norm_folding import fold_batch_norms
from dmgbench.models.runtime.devices import VOLTA_CAPABILITY, select_runtime
from dmgbench.models.runtime.transfers import copy_to_device, copy_to_numpy, pin_host_memory

GPU_BATCH_SIZE = 8
PROBABILITY_STRIDE = 4
MAX_COMPILED_GRAPHS = 64  # torch's default of 8 per code object is too low for an ensemble
# On an H100, compilation takes about 10 s and saves 0.5 to 2 ms per megapixel.
AUTO_COMPILE_MIN_PIXELS = 10e9

_stance_lock = threading.Lock()  # the compiler stance is global, and each GPU of a job has its own thread


class TorchModel(DamageModel):
    """A damage model that runs on torch.

    Subclasses pass each network to `optimize_for_inference`, and implement `compute_scores` and `decide`.
    """

    multiple = 32
    memory_format = torch.channels_last

    def __init__(self, spec: ModelSpec) -> None:
        self.runtime = select_runtime(spec.device, spec.precision)
        self.default_batch_size = GPU_BATCH_SIZE if self.runtime.is_cuda else 1
        self._compile = spec.compile
        self._uncompiled_networks: list[nn.Module] = []
        self._max_input_size = 0
        self._compile_context: Callable[[Tensor], Any] = nullcontext

    @abstractmethod
    def compute_scores(self, pre: Tensor, post: Tensor) -> Any:
        """Run the networks on a batch.

        Args:
            pre: Pre images, (n, 3, height, width), RGB in 0..1, on the runtime's device and in its dtype.
            post: Post images in the same format.

        Returns:
            The scores that `decide` accepts.
        """

    def optimize_for_inference(self, network: nn.Module, example_inputs: Sequence[Tensor]) -> nn.Module:
        """Fold a network's batch norms, convert it to the runtime's device and dtype, and register it for compilation.

        Args:
            network: An fp32 network on the CPU, which is modified in place.
            example_inputs: Small inputs for one forward pass.

        Returns:
            `network`.
        """
        fold_batch_norms(network, example_inputs)
        network.requires_grad_(False).to(self.runtime.device, self.runtime.dtype, memory_format=self.memory_format)  # type: ignore[call-overload]
        self._uncompiled_networks.append(network)
        return network

    def configure_for_workload(self, pixel_count: float) -> None:
        self.add_warnings(*self.runtime.warnings)
        supports_compile = (
            self.runtime.is_cuda and torch.cuda.get_device_capability(self.runtime.device) >= VOLTA_CAPABILITY
        )
        is_worth_compiling = supports_compile and pixel_count >= AUTO_COMPILE_MIN_PIXELS
        if is_worth_compiling:
            torch.backends.cudnn.benchmark = True
        if is_worth_compiling if self._compile is None else self._compile:
            while self._uncompiled_networks:
                # Ensemble members share their code. By default torch would treat them as one network with
                # dynamic shapes, and compile slower kernels.
                self._uncompiled_networks.pop().compile(dynamic=False)
                self.compiled, self._compile_context = True, self._select_compile_stance

    def prepare(self, pre: Image, post: Image) -> tuple[Tensor, Tensor]:
        return self.prepare_images(list(pre), list(post))

    def prepare_images(self, pre: Sequence[Image], post: Sequence[Image]) -> tuple[Tensor, Tensor]:
        with self._translate_torch_errors():
            return self._upload_images(pre), self._upload_images(post)

    def decide_into(self, scores: Any, allocators: Sequence[ArrayAllocator]) -> list[Prediction]:
        with self._translate_torch_errors():  # postprocessing also allocates device memory
            return super().decide_into(scores, allocators)

    def pin_host_memory(self, buffer: NDArray[np.uint8]) -> None:
        if self.runtime.is_cuda:
            pin_host_memory(buffer, self.runtime.device)

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Any:
        return self.run_optimized(self.compute_scores, *inputs)

    def run_optimized(self, forward_function: Callable[..., Any], *inputs: Any) -> Any:
        """Run the optimized networks in inference mode. If automatic compilation fails, fall back to eager mode.

        Args:
            forward_function: Function that calls the networks.
            *inputs: Its arguments. The size of the first determines whether to compile again.

        Returns:
            The result of `forward_function`.

        Raises:
            OutOfDeviceMemoryError: If the device runs out of memory.
            DmgbenchError: If explicitly requested compilation fails.
        """
        with self._translate_torch_errors(), torch.inference_mode():
            try:
                with self._compile_context(inputs[0]):
                    return forward_function(*inputs)
            except RuntimeError as error:
                if not (self.compiled and _is_compile_error(error)) or self._compile:
                    raise
                self.add_warnings(
                    f"The model runs uncompiled because torch.compile failed ({_summarize_error(error)})."
                )
                self.compiled, self._compile_context = False, lambda _: torch.compiler.set_stance("force_eager")
        return self.run_optimized(forward_function, *inputs)

    @contextmanager
    def _select_compile_stance(self, images: Tensor) -> Iterator[None]:
        """Allow compilation only if `images` is the largest input so far. Smaller inputs would not amortize it."""
        is_largest_input, self._max_input_size = (
            images.numel() > self._max_input_size,
            max(images.numel(), self._max_input_size),
        )
        torch._dynamo.config.cache_size_limit = MAX_COMPILED_GRAPHS  # this setting is thread-local
        with _stance_lock, torch.compiler.set_stance("default" if is_largest_input else "eager_on_recompile"):
            yield

    @contextmanager
    def _translate_torch_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            self._max_input_size = 0  # compile for the smaller batch that follows
            raise OutOfDeviceMemoryError(
                f"{self.card.name} ran out of memory on {self.card.device}. Free the GPU, or use --device cpu."
            ) from error
        except RuntimeError as error:
            if not _is_compile_error(error):
                raise
            raise DmgbenchError(
                f"torch cannot compile {self.card.name} ({_summarize_error(error)}). Add --no-compile."
            ) from error

    def synchronize(self) -> None:
        self.runtime.synchronize()

    def count_macs(self, inputs: tuple[Tensor, Tensor]) -> int:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as flop_counter:
            self.forward(inputs)
        return flop_counter.get_total_flops() // 2

    def _upload_images(self, images: Image | Sequence[Image]) -> Tensor:
        # NumPy's (n, height, width, 3) layout is already channels-last.
        return copy_to_device(images, self.runtime.device).permute(0, 3, 1, 2).to(self.runtime.dtype).div_(255)


def _is_compile_error(error: Exception) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n\n")[0].replace("\n", " ")[:300]


def count_parameters(network: nn.Module) -> int:
    """Count the parameters of a network.

    Args:
        network: Network to inspect.

    Returns:
        The total number of parameter elements.
    """
    return sum(parameter.numel() for parameter in network.parameters())


def build_pixel_predictions(building_masks: Tensor, damage_classes: Tensor, probabilities: Tensor) -> list[Prediction]:
    """Build predictions from per-pixel outputs.

    The probabilities are average-pooled to `PROBABILITY_STRIDE`, because at full resolution they take 16 MiB per pair.

    Args:
        building_masks: Building masks, (n, height, width).
        damage_classes: Damage masks of the same shape.
        probabilities: Damage class probabilities, (n, 4, height, width).

    Returns:
        One prediction per pair.
    """
    pooled_probabilities = F.avg_pool2d(probabilities, PROBABILITY_STRIDE, ceil_mode=True)
    return [
        Prediction(building_mask, damage_mask, pair_probabilities, PROBABILITY_STRIDE)
        for building_mask, damage_mask, pair_probabilities in zip(
            *map(copy_to_numpy, (building_masks, damage_classes, pooled_probabilities)), strict=True
        )
    ]
