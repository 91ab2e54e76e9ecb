"""The candidate views of a run, in order of preference: each post scene with the pre scene, then each without it.

A post scene is opened lazily. Opening reads, co-registers and validates it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import shapely

from dmgbench.core.errors import raise_validation_errors
from dmgbench.geo.grid import Area, Geometries
from dmgbench.geo.imagery.alignment import translate_scene
from dmgbench.geo.imagery.layout import SceneLayout
from dmgbench.geo.imagery.pairs import ScenePair, prepare_pair, prepare_post_only_pair, validate_distinct_files
from dmgbench.geo.imagery.patches import NoImageryError
from dmgbench.geo.imagery.scenes import Scene
from dmgbench.geo.sources.acquisitions import Acquisition
from dmgbench.geo.sources.selection import MAX_FINE_RESOLUTION_M
from dmgbench.geo.vectors.geometries import extract_polygons
from dmgbench.results.scene import PostAcquisition
from dmgbench.results.validation_findings import ValidationFinding, raise_findings
from dmgbench.validation.alignment import PixelOffset
from dmgbench.validation.coregistration import MAX_SPREAD_M
from dmgbench.validation.swap_detection import PredictFunction

MIN_FILE_OVERLAP_M2 = 100  # about the area of a house


@dataclass(frozen=True)
class SceneValidationOptions:
    """Settings for co-registering and validating scenes.

    Attributes:
        predict: Prediction function for the swap check and for co-registration to footprints.
        validate_order: Returns findings about the temporal order of a pre and a post acquisition.
        offset: Initial offset of the post scenes (`--offset`).
        force: Whether to use scenes that have validation findings.
    """

    predict: PredictFunction
    validate_order: Callable[[Acquisition | None, Acquisition], list[ValidationFinding]]
    offset: PixelOffset
    force: bool


@dataclass(frozen=True)
class SceneView:
    post_index: int  # index into the post scenes, which are sorted latest first
    post_only: bool
    reverse_file_order: bool = False  # if true, the last of the scene's overlapping files takes precedence


class CoarsePreError(Exception):
    """The pre scene is too coarse, but footprints can be classified without it. The argument is the cause."""


class SceneViews:
    """The views of a run, opened on demand.

    Attributes:
        candidates: All views in order of preference.
        first_valid_index: Index of the first view that passes validation.
        primary_pair: Scene pair of that view.
        overlap: Region that the run maps, in the grid's CRS.
        names: Unique display name of each post scene.
    """

    def __init__(self, layout: SceneLayout, footprints: Geometries | None, options: SceneValidationOptions) -> None:
        """Open views until one passes validation.

        Args:
            layout: Grid and scenes.
            footprints: Footprints in the grid's CRS, which enable post-only views, or None.
            options: Co-registration and validation settings.

        Raises:
            DmgbenchError: If no view passes validation, or a post scene shares a file with the pre scene.
            CoarsePreError: If the pre scene is too coarse and the footprints can be classified without it.
        """
        self.grid, self.pre, self.posts = layout.grid, layout.pre, layout.posts
        self.options, self._area, self._footprints = options, layout.area, footprints
        self._pairs: dict[SceneView, ScenePair | None] = {}
        self._failures: dict[SceneView, tuple[list[str], list[str]]] = {}  # causes, and full error messages
        self.candidates = [
            SceneView(post_index, post_only, reverse_file_order)
            for post_only in [False] * bool(self.pre) + [True] * (footprints is not None)
            for post_index, post_scene in enumerate(self.posts)
            for reverse_file_order in [False] + [True] * _may_contain_several_acquisitions(post_scene)
        ]
        if self.pre:  # a shared file invalidates the arguments, not only one acquisition
            raise_findings(
                [finding for post_scene in self.posts for finding in validate_distinct_files(self.pre, post_scene)],
                options.force,
            )
        self.first_valid_index, self.primary_pair = self._open_first_valid_view()
        self.pre = self.primary_pair.pre  # the other views reuse its fitted stretch
        earlier_posts = (
            translate_scene(post_scene, options.offset)
            for post_scene in self.posts[self.candidates[self.first_valid_index].post_index + 1 :]
        )
        post_extent = (
            shapely.union_all([post_scene.compute_extent() for post_scene in (self.primary_pair.post, *earlier_posts)])
            & layout.requested_area
        )
        self.overlap = extract_polygons(
            post_extent & (self.pre.compute_extent() | layout.area) if self.pre else post_extent
        )
        short_names = [PurePath(post_scene.name).name for post_scene in self.posts]
        self.names = (
            short_names if len(set(short_names)) == len(short_names) else [post_scene.name for post_scene in self.posts]
        )

    def has_imagery(self, area: Area) -> bool:
        """Check whether any scene may have imagery in an area, without reading pixels.

        Args:
            area: Row and column slices of the grid.

        Returns:
            True if the pre scene or any view may have imagery there.
        """
        return bool(self.pre and self.pre.has_imagery(area)) or any(
            self.may_cover_area(view, area) for view in self.candidates
        )

    def find_first_covering_view(self, area: Area) -> int:
        """Find the first valid view with imagery in an area, opening views as needed.

        Args:
            area: Row and column slices of the grid.

        Returns:
            The index of that view, or `first_valid_index` if there is none.
        """
        usable_indices = (
            view_index
            for view_index, view in enumerate(self.candidates)
            if self.may_cover_area(view, area) and self.open_view(view)
        )
        return next(usable_indices, self.first_valid_index)

    def may_cover_area(self, view: SceneView, area: Area) -> bool:
        """Check whether a view may have imagery in an area, without reading pixels.

        Args:
            view: One of `candidates`.
            area: Row and column slices of the grid.

        Returns:
            False only if the view certainly contributes no imagery there.
        """
        post_scene = translate_scene(self.posts[view.post_index], self.options.offset)
        if not (view.post_only or (self.pre and self.pre.has_imagery(area))):
            return False
        return _has_overlapping_files(post_scene, area) if view.reverse_file_order else post_scene.has_imagery(area)

    def open_view(self, view: SceneView) -> ScenePair | None:
        """Read, co-register and validate a view, and cache the result.

        Args:
            view: One of `candidates`.

        Returns:
            Its scene pair, or None if it fails validation.

        Raises:
            CoarsePreError: If the pre scene is too coarse and the footprints can be classified without it.
            DmgbenchError: If a file cannot be read.
        """
        if view.reverse_file_order:
            pair = self.open_view(replace(view, reverse_file_order=False))
            return pair and replace(pair, post=_reverse_file_order(pair.post))
        if view not in self._pairs:
            self._pairs[view] = None
            try:
                pair = self._prepare_view(view)
            except NoImageryError as error:
                self._failures[view] = [str(error)], [str(error)]
                return None
            if pair and pair.findings and not self.options.force:
                self._failures[view] = (
                    [finding.cause for finding in pair.findings],
                    [finding.error_message for finding in pair.findings],
                )
                return None
            self._pairs[view] = pair
        return self._pairs[view]

    @property
    def forced_findings(self) -> list[ValidationFinding]:
        return list(dict.fromkeys(finding for pair in self._pairs.values() if pair for finding in pair.findings))

    def build_records(self, building_counts_by_view: Mapping[int, int]) -> list[PostAcquisition]:
        """Build the post scene records of scene.json.

        Args:
            building_counts_by_view: Number of assessed buildings for each view index.

        Returns:
            One record per post scene, latest first.
        """
        counts_by_scene: Counter[tuple[int, bool]] = Counter()
        for view_index, building_count in building_counts_by_view.items():
            counts_by_scene[self.candidates[view_index].post_index, self.candidates[view_index].post_only] += (
                building_count
            )
        records = []
        for post_index, post_scene in enumerate(self.posts):
            view = SceneView(post_index, post_only=not self.pre)
            pair, causes = self._pairs.get(view), self._failures.get(view, ([], []))[0]
            records.append(
                PostAcquisition(
                    name=self.names[post_index],
                    scene=post_scene.to_record(),
                    read=view in self._pairs,
                    offset=pair.offset if pair else None,
                    left_out=causes,
                    buildings=counts_by_scene[post_index, False] + counts_by_scene[post_index, True],
                    post_only=counts_by_scene[post_index, True],
                )
            )
        return records

    def iter_warnings(self, records: Sequence[PostAcquisition]) -> Iterator[str]:
        """Report excluded scenes, coarse resolutions, and offsets that were not measured or not corrected.

        Args:
            records: Records from `build_records`.

        Yields:
            Warning messages.
        """
        for view, (causes, _) in self._failures.items():
            qualifier = " where the pre scene has no usable imagery" if view.post_only and self.pre else ""
            yield f"{self.names[view.post_index]} was excluded{qualifier}. {' '.join(causes)}"
        pairs_by_post_index = {view.post_index: pair for view, pair in self._pairs.items() if pair}
        for scene in filter(None, (self.pre, *(pair.post for pair in pairs_by_post_index.values()))):
            if (resolution_m := round(scene.metres_per_pixel, 3)) > MAX_FINE_RESOLUTION_M:
                yield f"{scene.name} has pixels of {resolution_m:.1f} m. The models expect 0.5 m, so accuracy drops."
        for post_index, pair in pairs_by_post_index.items():
            if len(records) > 1 and not records[post_index].buildings:
                continue
            post_name = self.names[post_index]
            scene_names = "the scenes" if len(self.posts) == 1 else f"{post_name} and the pre scene"
            scene_names = scene_names if pair.pre else f"{post_name} and the footprints"
            if pair.offset is None:
                yield f"The offset between {scene_names} could not be measured. Check their co-registration."
            elif not pair.offset.corrected and (spread_m := pair.offset.spread_m) > MAX_SPREAD_M:
                yield f"The offset between {scene_names} varies by {spread_m} m and was not corrected."

    def _open_first_valid_view(self) -> tuple[int, ScenePair]:
        for view_index, view in enumerate(self.candidates):
            if pair := self.open_view(view):
                return view_index, pair
        raise_validation_errors([message for _, messages in self._failures.values() for message in messages])
        raise AssertionError

    def _prepare_view(self, view: SceneView) -> ScenePair | None:
        post_scene, options = self.posts[view.post_index], self.options
        if self.pre and not view.post_only:
            return self._prepare_paired_view(self.pre, post_scene)
        if self.pre:
            if not (pair := self.open_view(replace(view, post_only=False))):
                return None
            if pair.offset and pair.offset.patches:
                return replace(pair, pre=None)  # already co-registered to the pre scene, like the footprints
        assert self._footprints is not None
        pair = prepare_post_only_pair(post_scene, self._footprints, self._area, options.predict, options.offset)
        return (
            pair
            if self.pre
            else replace(pair, findings=[*options.validate_order(None, post_scene.acquisition), *pair.findings])
        )

    def _prepare_paired_view(self, pre_scene: Scene, post_scene: Scene) -> ScenePair:
        options = self.options
        pair = prepare_pair(pre_scene, post_scene, self._area, options.predict, options.offset)
        coarse_findings = [
            finding for finding in pair.findings if (finding.side, finding.kind) == ("pre", "too-coarse")
        ]
        order_findings = options.validate_order(pre_scene.acquisition, post_scene.acquisition)
        if (
            coarse_findings
            and self._footprints is not None
            and not (order_findings or options.force or any(self._pairs.values()))
        ):
            raise CoarsePreError(coarse_findings[0].cause)
        return replace(pair, findings=[*order_findings, *pair.findings])


def _may_contain_several_acquisitions(post_scene: Scene) -> bool:
    """Return whether the files may be from different acquisitions. Only STAC metadata can rule that out."""
    return len(post_scene.files) > 1 and not all(file.date and file.date.by == "stac" for file in post_scene.files)


def _has_overlapping_files(scene: Scene, area: Area) -> bool:
    area_polygon = scene.grid.get_area_polygon(area)
    intersections = shapely.intersection(
        scene.file_boundaries.geometries[scene.file_boundaries.query(area_polygon)], area_polygon
    )
    return bool(shapely.area(intersections).sum() - shapely.union_all(intersections).area > MIN_FILE_OVERLAP_M2)


def _reverse_file_order(scene: Scene) -> Scene:
    acquisition = replace(scene.acquisition, files=scene.files[::-1])
    return replace(
        scene, acquisition=acquisition, file_boundaries=shapely.STRtree(scene.file_boundaries.geometries[::-1])
    )
