"""Assessment of two plain images as a scene, which enables the HTML report, the random sample and `correct`."""

from pathlib import Path
from typing import Any

import rasterio
from affine import Affine
from msgspec.structs import replace

from dmgbench.core.damage_classes import METRES_PER_PIXEL, Image
from dmgbench.core.files import check_accessible, check_path_encoding, compute_sha256, write_atomically
from dmgbench.core.identity import compute_fingerprint
from dmgbench.data.dates import AcquisitionDate, parse_date
from dmgbench.data.images import read_pair
from dmgbench.models.damage_model import DamageModel
from dmgbench.results.scene import SceneResult
from dmgbench.results.validation_findings import raise_findings
from dmgbench.validation.findings import SIDES, ValidationInput, validate_image_quality
from dmgbench.validation.occlusion import analyze_pair_occlusion
from dmgbench.validation.scale import format_pixel_size_note, validate_pixel_size
from dmgbench.workflows.pairs.validation import iter_name_warnings, validate_image_scale, validate_path_order
from dmgbench.workflows.scene.assess import assess_scene

# The origin is at sea in the Gulf of Guinea, so that it cannot be mistaken for an actual georeference.
SYNTHETIC_CRS, ORIGIN_EASTING_M, ORIGIN_NORTHING_M = "EPSG:32631", 500_000, 100_000


def assess_plain_pair(
    model: DamageModel | str,
    pre_path: Path,
    post_path: Path,
    output_directory: Path,
    pixel_size_m: float | None,
    scene_options: dict[str, Any],
) -> SceneResult:
    """Copy two plain images to GeoTIFFs with synthetic coordinates, and assess those.

    The copies lose the original paths and declare a pixel size, so the checks that depend on either run here.

    Args:
        model: A loaded model, or a model name.
        pre_path: Path of the pre-disaster image.
        post_path: Path of the post-disaster image.
        output_directory: Output directory. The copies are written to its `placed` subdirectory.
        pixel_size_m: Meters per pixel, or None for 0.5 m.
        scene_options: Keyword arguments for `assess_scene`.

    Returns:
        The result of `assess_scene`, with warnings about the file names and the pixel size.

    Raises:
        DmgbenchError: If `pixel_size_m` or an image is invalid, validation fails, or `assess_scene` fails.
    """
    validate_pixel_size(pixel_size_m)
    images = read_pair(pre_path, post_path)
    specified_dates = (
        AcquisitionDate(parse_date(date_value, f"--{phase}-date"), "option")
        if (date_value := scene_options.get(f"{phase}_date"))
        else None
        for phase in SIDES
    )
    findings = validate_path_order(pre_path, post_path, *specified_dates)
    quality_findings = []
    if pixel_size_m is None:
        validation_input = ValidationInput(
            (str(pre_path), str(post_path)), [analyze_pair_occlusion(*images)], is_registered=True
        )
        quality_findings = validate_image_quality(validation_input)
        findings += validate_image_scale([pre_path])
    raise_findings([*findings, *quality_findings], scene_options.get("force", False))
    # `assess_scene` reports the single-image findings itself, so only the findings about the pair are forwarded.
    findings += [finding for finding in quality_findings if finding.side is None]
    pre_copy_path, post_copy_path = _georeference_pair(
        pre_path, post_path, images, output_directory, pixel_size_m or METRES_PER_PIXEL
    )
    scene_options = {"title": f"{post_path.stem} (made-up coordinates)"} | scene_options
    result = assess_scene(
        model, pre_copy_path, post_copy_path, output_directory, source_findings=findings, **scene_options
    )
    return replace(
        result,
        warnings=[format_pixel_size_note(pixel_size_m), *iter_name_warnings(pre_path, post_path), *result.warnings],
    )


def _georeference_pair(
    pre_path: Path, post_path: Path, images: tuple[Image, Image], output_directory: Path, pixel_size_m: float
) -> tuple[Path, Path]:
    """Write the GeoTIFF copies and return their paths, which are content-addressed so that reruns reuse the files."""
    copy_directory = (
        output_directory / "placed" / compute_fingerprint(compute_sha256(pre_path, post_path), pixel_size_m)[:6]
    )
    copy_paths = copy_directory / "1" / f"{pre_path.stem}.tif", copy_directory / "2" / f"{post_path.stem}.tif"
    for path, image in zip(copy_paths, images, strict=True):
        check_path_encoding(path)
        if not path.exists():
            check_accessible(path)
            _write_geotiff(path, image, Affine(pixel_size_m, 0, ORIGIN_EASTING_M, 0, -pixel_size_m, ORIGIN_NORTHING_M))
    return copy_paths


def _write_geotiff(output_path: Path, image: Image, transform: Affine) -> None:
    height, width, band_count = image.shape
    with (
        write_atomically(output_path) as temporary_path,
        rasterio.open(
            temporary_path, "w", "GTiff", width, height, band_count, SYNTHETIC_CRS, transform, "uint8", tiled=True
        ) as dataset,
    ):
        dataset.write(image.transpose(2, 0, 1))
