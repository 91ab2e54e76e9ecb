"""Compare decoding on the GPU with decoding on all CPU cores, for PNG, JPEG and tiled deflate TIFF.

    python -m benchmarks.speed.gpu_decoding XBD

Requires nvidia-nvcomp-cu13 and nvidia-nvimgcodec-cu13[nvjpeg,nvtiff]. GPU times include copying the pixels to the
host, where validation needs them. For PNG the GPU only inflates, and does not reverse the row filters.
"""

import ctypes
import multiprocessing
import site
import struct
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import rasterio

from benchmarks.common.inputs import CRS, SCENE_TRANSFORM, TILE_SIZE
from benchmarks.common.measurement import measure_median_seconds, print_hardware
from dmgbench.core.hardware import count_usable_cores, disable_malloc_trimming
from dmgbench.data.codecs import encode_jpeg
from dmgbench.data.images import read_image

BATCH_SIZES = (16, 96, 512)  # images; 96 is the in-flight count with 16 workers
CPU_IMAGE_COUNT = 1024
LIBRARY_PATTERNS = ("libnvcomp.so.*", "libnvjpeg.so.*", "libnvtiff.so.*")


def write_jpeg_and_tiff_copies(png_paths: Sequence[Path], output_directory: Path) -> dict[str, list[Path]]:
    for index, image in enumerate(map(read_image, png_paths)):
        (output_directory / f"{index}.jpg").write_bytes(encode_jpeg(image, 90))
        raster_properties = (TILE_SIZE, TILE_SIZE, 3, CRS, SCENE_TRANSFORM, "uint8")
        with rasterio.open(
            output_directory / f"{index}.tif",
            "w",
            "GTiff",
            *raster_properties,
            tiled=True,
            compress="deflate",
            predictor=2,
        ) as dataset:
            dataset.write(image.transpose(2, 0, 1))
    return {
        "PNG": list(png_paths),
        "JPEG": sorted(output_directory.glob("*.jpg")),
        "TIFF": sorted(output_directory.glob("*.tif")),
    }


def decode_on_cpu(image_path: Path) -> int:
    return read_image(image_path).size


def read_deflate_stream(png_path: Path) -> np.ndarray:
    """Concatenate the IDAT chunks, and remove the zlib header and checksum."""
    content, offset, chunks = png_path.read_bytes(), 8, []
    while offset < len(content):
        chunk_length, chunk_type = struct.unpack_from(">I4s", content, offset)
        chunks += [content[offset + 8 : offset + 8 + chunk_length]] * (chunk_type == b"IDAT")
        offset += 12 + chunk_length
    return np.frombuffer(bytearray(b"".join(chunks)[2:-4]), np.uint8)


def build_png_decoder(png_paths: Sequence[Path]) -> Callable[[], None]:
    import torch
    from nvidia import nvcomp

    codec = nvcomp.Codec(algorithm="Deflate", bitstream_kind=nvcomp.BitstreamKind.RAW)
    streams = [torch.from_numpy(read_deflate_stream(path)).pin_memory() for path in png_paths]
    expected_bytes = zlib.decompress(streams[0].numpy(), -zlib.MAX_WBITS)
    host_buffer = torch.empty(len(expected_bytes), dtype=torch.uint8, pin_memory=True)

    def decode_batch() -> None:
        device_streams = [stream.cuda(non_blocking=True) for stream in streams]
        torch.cuda.synchronize()
        decoded_buffers = codec.decode(list(map(nvcomp.as_array, device_streams)))
        torch.cuda.synchronize()
        for decoded_buffer in reversed(decoded_buffers):
            host_buffer.copy_(torch.as_tensor(decoded_buffer, device="cuda").view(torch.uint8), non_blocking=True)
        torch.cuda.synchronize()

    decode_batch()
    assert host_buffer.numpy().tobytes() == expected_bytes
    return decode_batch


def build_image_decoder(image_paths: Sequence[Path]) -> Callable[[], None]:
    import torch
    from nvidia import nvimgcodec

    backend_kinds = nvimgcodec.BackendKind
    decoder = nvimgcodec.Decoder(
        backends=[
            nvimgcodec.Backend(kind)
            for kind in (backend_kinds.HW_GPU_ONLY, backend_kinds.GPU_ONLY, backend_kinds.HYBRID_CPU_GPU)
        ]
    )
    host_buffer = torch.empty((TILE_SIZE, TILE_SIZE, 3), dtype=torch.uint8, pin_memory=True)

    def decode_batch() -> None:
        images = decoder.read(list(map(str, image_paths)))
        torch.cuda.synchronize()
        for image in reversed(images):
            host_buffer.copy_(torch.as_tensor(image, device="cuda"), non_blocking=True)
        torch.cuda.synchronize()

    decode_batch()
    assert np.abs(host_buffer.numpy() - read_image(image_paths[0]).astype(int)).mean() < 2
    return decode_batch


def load_nvidia_libraries() -> None:
    """Load the libraries that pip installs outside of the loader's search path."""
    for site_directory in site.getsitepackages():
        for pattern in LIBRARY_PATTERNS:
            for library_path in Path(site_directory, "nvidia").rglob(pattern):
                ctypes.CDLL(str(library_path), ctypes.RTLD_GLOBAL)


def main(data_directory: Path, temporary_directory: Path) -> None:
    paths_by_format = write_jpeg_and_tiff_copies(
        sorted(data_directory.rglob("*_disaster.png"))[:16], temporary_directory
    )
    cpu_throughputs = {}
    with ProcessPoolExecutor(
        count_usable_cores(), multiprocessing.get_context("fork"), disable_malloc_trimming
    ) as pool:
        for format_name, paths in paths_by_format.items():
            decode_all = partial(pool.map, decode_on_cpu, list(islice(cycle(paths), CPU_IMAGE_COUNT)), chunksize=4)
            [median_seconds] = measure_median_seconds(
                {format_name: lambda decode_all=decode_all: sum(decode_all())}, 1
            ).values()
            cpu_throughputs[format_name] = CPU_IMAGE_COUNT / median_seconds
    load_nvidia_libraries()
    print("| Format | Images per batch | CPU, images/s | GPU, images/s | Ratio | Busy cores with the GPU |")
    print("|---|--:|--:|--:|--:|--:|")
    for format_name, paths in reversed(paths_by_format.items()):
        for batch_size in BATCH_SIZES:
            decode_batch = (build_png_decoder if format_name == "PNG" else build_image_decoder)(
                list(islice(cycle(paths), batch_size))
            )
            start_cpu_time = time.process_time()
            [median_seconds] = measure_median_seconds(
                {format_name: decode_batch}, round_count=3, warm_up_count=0
            ).values()
            busy_core_count, gpu_throughput = (
                (time.process_time() - start_cpu_time) / 3 / median_seconds,
                batch_size / median_seconds,
            )
            print(
                f"| {format_name} | {batch_size} | {cpu_throughputs[format_name]:,.0f} | {gpu_throughput:,.0f} "
                f"| {gpu_throughput / cpu_throughputs[format_name]:.2f} | {busy_core_count:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    print_hardware()
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory))
