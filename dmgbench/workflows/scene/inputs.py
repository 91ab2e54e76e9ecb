"""Inputs of a scene run: the imagery, and the user's footprints and districts."""

from dataclasses import dataclass, replace
from math import dist
from pathlib import Path, PurePath

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.urls import get_location_path, parse_location
from dmgbench.data.xbd.file_names import are_named_in_order
from dmgbench.engine.run_directory import RunIdentity
from dmgbench.geo.imagery.layout import SceneLayout, build_layout, extend_layout_to_footprints
from dmgbench.geo.imagery.views import CoarsePreError, SceneValidationOptions, SceneViews
from dmgbench.geo.sources.acquisitions import Acquisition, Imagery
from dmgbench.geo.vectors.districts import Districts
from dmgbench.geo.vectors.features import ProjectedFeatures
from dmgbench.geo.vectors.reading import read_features
from dmgbench.models.damage_model import DamageModel
from dmgbench.results.validation_findings import ValidationFinding
from dmgbench.validation.alignment import OFFSET_TOLERANCE_M, PixelOffset
from dmgbench.validation.pair_order import check_pair_order


@dataclass(frozen=True)
class VectorOptions:
    """The vector file arguments of `assess_scene`. A layer or field without its file raises `DmgbenchError`."""

    footprints: str | Path | None
    footprints_layer: str | None
    districts: str | Path | None
    districts_layer: str | None
    district_field: str | None

    def __post_init__(self) -> None:
        for option_name, option_value, required_option, vector_path in (
            ("--footprints-layer", self.footprints_layer, "--footprints", self.footprints),
            ("--districts-layer", self.districts_layer, "--districts", self.districts),
            ("--district-field", self.district_field, "--districts", self.districts),
        ):
            if option_value is not None and vector_path is None:
                raise DmgbenchError(f"{option_name} requires {required_option} FILE.")

    @property
    def vector_paths(self) -> list[Path]:
        return [Path(path) for path in (self.footprints, self.districts) if path is not None]


@dataclass(frozen=True)
class SceneInputs:
    """The opened and validated inputs of a scene run.

    Attributes:
        views: Pre and post imagery on the output grid.
        footprints: User-supplied building footprints in the grid's CRS.
        districts: Areas for which counts are reported.
        selection_notes: Descriptions of the imagery that was selected, and of its order.
        warnings: Warnings from opening the inputs.
    """

    views: SceneViews
    footprints: ProjectedFeatures | None
    districts: Districts | None
    selection_notes: list[str]
    warnings: list[str]

    def compute_run_identity(self, model: DamageModel, with_region_validation: bool = True) -> RunIdentity:
        """Compute the run identity, which determines whether existing results can be reused.

        Metadata is not part of it. The dates affect the results only through the order of the post scenes.

        Args:
            model: Model whose metadata is included in the identity.
            with_region_validation: Whether to record that `--force` disables validation by area.

        Returns:
            The identity of these inputs combined with `model`.
        """
        views, districts = self.views, self.districts
        job_inputs = {
            "the pre scene": views.pre and views.pre.identity,
            "the post scene": [post.identity for post in views.posts],
            "the area": (views.grid, views.primary_pair.offset, views.overlap.wkb, views.options.offset),
            "the footprints": self.footprints and self.footprints.features.compute_digest(),
            "the districts": districts and (districts.features.compute_digest(), districts.names),
        }
        job_settings = {
            "skipping": (model.skips_empty_regions, model.spec is None or model.spec.skip),
            "--force": views.options.force if len(views.candidates) > 1 else None,
            "validation by area (--force)": False if views.options.force and with_region_validation else None,
        }
        return RunIdentity.from_settings(job_inputs, model.card, job_settings)


def open_scene_inputs(
    model: DamageModel, imagery: Imagery, vector_options: VectorOptions, validation_options: SceneValidationOptions
) -> SceneInputs:
    """Open, align and validate the imagery, and read the vector files.

    An offset can only be measured on a grid. A large offset extends the overlap beyond that grid, so the inputs are
    then reopened on a new one.

    Args:
        model: Loaded model that will process the imagery.
        imagery: Pre and post acquisitions.
        vector_options: Paths and layer names of the footprint and district files.
        validation_options: Callbacks and settings for imagery validation.

    Returns:
        The opened inputs.

    Raises:
        DmgbenchError: If an input is invalid, or the imagery fails validation.
    """
    scene_layout = build_layout(imagery, offset_m=validation_options.offset.east_north_m)
    scene_inputs = _open_with_layout(scene_layout, model, imagery, vector_options, validation_options)
    post = scene_inputs.views.primary_pair.post
    if dist(measured_offset_m := (post.east_m, post.north_m), scene_layout.offset_m) > OFFSET_TOLERANCE_M:
        if len(imagery.posts) == 1:
            validation_options = replace(validation_options, offset=PixelOffset.from_metres(*measured_offset_m))
        return _open_with_layout(
            build_layout(imagery, offset_m=measured_offset_m), model, imagery, vector_options, validation_options
        )
    return scene_inputs


def _open_with_layout(
    scene_layout: SceneLayout,
    model: DamageModel,
    imagery: Imagery,
    vector_options: VectorOptions,
    validation_options: SceneValidationOptions,
) -> SceneInputs:
    footprints, districts = (
        _read_footprints(vector_options, scene_layout, model.post_only),
        _read_districts(vector_options),
    )
    pre_scene_substitute = footprints.geometries if footprints and model.post_only else None
    if pre_scene_substitute is not None:
        scene_layout = extend_layout_to_footprints(scene_layout, imagery, pre_scene_substitute)
    try:
        views = SceneViews(scene_layout, pre_scene_substitute, validation_options)
    except CoarsePreError as error:
        imagery = replace(imagery, pre=None)
        scene_inputs = _open_with_layout(
            build_layout(imagery, offset_m=scene_layout.offset_m), model, imagery, vector_options, validation_options
        )
        return replace(scene_inputs, warnings=[f"{error} The footprints were classified without the pre scene."])
    return SceneInputs(views, footprints, districts, [*imagery.messages, *_describe_post_order(views)], [])


def check_scene_order(pre_acquisition: Acquisition | None, post_acquisition: Acquisition) -> list[ValidationFinding]:
    """Detect swapped pre and post scenes from their names and dates.

    Args:
        pre_acquisition: Scene passed as pre. If None, only the name of `post_acquisition` is checked.
        post_acquisition: Scene passed as post.

    Returns:
        One "swapped" finding, or an empty list if there is no evidence of a swap.
    """
    post_path = get_location_path(parse_location(post_acquisition.name))
    if pre_acquisition:
        return check_pair_order(
            get_location_path(parse_location(pre_acquisition.name)),
            post_path,
            (next(iter(pre_acquisition.dates), None), post_acquisition.date),
        )
    if are_named_in_order(PurePath("post"), post_path) is False:
        return [
            ValidationFinding(
                "swapped",
                f"The name of {post_acquisition.name} indicates a pre-disaster scene.",
                "Provide a post-disaster scene.",
            )
        ]
    return []


def _read_footprints(
    vector_options: VectorOptions, scene_layout: SceneLayout, post_only: bool
) -> ProjectedFeatures | None:
    if vector_options.footprints is None:
        return None
    crs, footprints_path = scene_layout.grid.crs, Path(vector_options.footprints)
    region = scene_layout.post_area if post_only else scene_layout.area, crs
    features = read_features(
        footprints_path, vector_options.footprints_layer, layer_option="--footprints-layer", region=region
    )
    return ProjectedFeatures(features, features.transform_to(crs))


def _read_districts(vector_options: VectorOptions) -> Districts | None:
    if vector_options.districts is None:
        return None
    features = read_features(
        Path(vector_options.districts), vector_options.districts_layer, layer_option="--districts-layer"
    )
    return Districts(features, vector_options.district_field)


def _describe_post_order(views: SceneViews) -> list[str]:
    if len(views.posts) == 1:
        return []
    has_date_flags = [post.acquisition.date is not None for post in views.posts]
    fallback_rule = "the last argument counts as the latest"
    ordering_rule = (
        "by date"
        if all(has_date_flags)
        else f"by date where known, else {fallback_rule}"
        if any(has_date_flags)
        else f"no dates, so {fallback_rule}"
    )
    if len({post.acquisition.resolution_tier for post in views.posts}) > 1:
        ordering_rule += ", with coarser imagery last"
    return [
        "Each building is classified from the latest scene in which it is visible. "
        f"Latest first ({ordering_rule}): {', '.join(views.names)}."
    ]
