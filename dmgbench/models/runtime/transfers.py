"""Host-device array transfers. CUDA transfers use dedicated copy streams, so that they overlap with computation."""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dmgbench.core.damage_classes import Image
from dmgbench.models.damage_model import ArrayAllocator

CUDA_HOST_REGISTER_PORTABLE = 1  # page-locked for every GPU
HOST_DTYPES = {torch.uint8: np.uint8, torch.float16: np.float16, torch.float32: np.float32}


@cache
def _get_copy_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """Return one cached stream per direction. torch pools memory per stream, so a new stream would reallocate."""
    return torch.cuda.Stream(device)


def pin_host_memory(buffer: NDArray[np.uint8], device: torch.device) -> None:
    """Page-lock a buffer until it is garbage-collected, which makes CUDA transfers from and to it asynchronous.

    If the driver rejects the buffer, transfers remain correct but slower.

    Args:
        buffer: A contiguous array.
        device: A CUDA device.
    """
    cuda_runtime, address = torch.cuda.cudart(), buffer.ctypes.data
    with torch.cuda.device(device):
        if int(cuda_runtime.cudaHostRegister(address, buffer.nbytes, CUDA_HOST_REGISTER_PORTABLE)) == 0:
            weakref.finalize(buffer, cuda_runtime.cudaHostUnregister, address).atexit = False
        else:
            with suppress(RuntimeError):  # the next kernel launch reports and clears the error
                torch.ones(1, device=device)


def wait_for_stream(stream: torch.cuda.Stream) -> None:
    """Wait for the queued operations of a stream. Unlike `Stream.synchronize`, this does not busy-wait.

    Args:
        stream: CUDA stream whose operations must complete before this function returns.
    """
    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


def copy_to_device(images: Image | Sequence[Image], device: torch.device) -> Tensor:
    """Copy images to a device as uint8, which transfers fewer bytes than float.

    Page-locked images are copied asynchronously, and must stay unchanged until the device's current stream completes.

    Args:
        images: uint8 arrays of one shape, or an array of them.
        device: Destination device.

    Returns:
        A uint8 tensor of the stacked images.
    """
    copy_stream = _get_copy_stream(device, "up") if device.type == "cuda" else None
    with torch.cuda.stream(copy_stream) if copy_stream is not None else nullcontext():
        device_images = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, device=device)
        distinct_count = len(images)
        while distinct_count > 1 and images[distinct_count - 1] is images[distinct_count - 2]:
            distinct_count -= 1  # a padded batch repeats its last image
        for index, image in enumerate(images[:distinct_count]):
            contiguous_image = image if image.flags.c_contiguous and image.flags.writeable else image.copy()
            device_images[index].copy_(torch.from_numpy(contiguous_image), non_blocking=copy_stream is not None)
        device_images[distinct_count:] = device_images[distinct_count - 1]
    if copy_stream is not None:
        compute_stream = torch.cuda.current_stream(device)
        compute_stream.wait_stream(copy_stream)
        device_images.record_stream(compute_stream)  # prevents reuse of the memory while it is being read
    return device_images


def copy_rows_to_host(tensors: Sequence[Tensor], allocators: Sequence[ArrayAllocator]) -> list[list[Any]]:
    """Copy the first rows of batched tensors into separately allocated arrays.

    Args:
        tensors: uint8 or floating-point tensors on one device. bfloat16 is converted to float32.
        allocators: For each row, the function that allocates its arrays.

    Returns:
        For each allocator, that row of every tensor.
    """
    tensors = [(tensor if tensor.dtype in HOST_DTYPES else tensor.float()).contiguous() for tensor in tensors]
    row_shapes_and_dtypes = [(tuple(tensor.shape[1:]), HOST_DTYPES[tensor.dtype]) for tensor in tensors]
    host_arrays_by_row = [
        [allocate_array(shape, dtype) for shape, dtype in row_shapes_and_dtypes] for allocate_array in allocators
    ]
    _download_tensors(
        [
            (torch.from_numpy(array), tensor[index])
            for index, row_arrays in enumerate(host_arrays_by_row)
            for array, tensor in zip(row_arrays, tensors, strict=True)
        ]
    )
    return host_arrays_by_row


def copy_to_numpy(tensor: Tensor) -> Any:
    """Copy a tensor to a NumPy array on the host.

    Args:
        tensor: Mask or scores on any device.

    Returns:
        A float32 array if `tensor` is floating-point, otherwise a uint8 array.
    """
    tensor = tensor.float() if tensor.is_floating_point() else tensor.to(torch.uint8)
    if tensor.device.type != "cuda":
        return tensor.cpu().numpy()
    pinned_tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    _download_tensors([(pinned_tensor, tensor)])
    return pinned_tensor.numpy()


def _download_tensors(destination_source_pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each source tensor into its host destination, and wait for all copies."""
    device = destination_source_pairs[0][1].device
    copy_stream = _get_copy_stream(device, "down") if device.type == "cuda" else None
    if copy_stream is not None:
        copy_stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(copy_stream) if copy_stream is not None else nullcontext():
        for destination, source in destination_source_pairs:
            destination.copy_(source, non_blocking=copy_stream is not None)
    if copy_stream is not None:
        wait_for_stream(copy_stream)
