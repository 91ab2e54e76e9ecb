"""The metadata of a scene run, which can change without rerunning inference."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.outputs.building_table import rename_attributes
from dmgbench.results.scene import SceneInput, SceneResult
from dmgbench.workflows.scene.inputs import SceneInputs


@dataclass(frozen=True)
class RunMetadata:
    """The values that describe a run in its output files, apart from those of the imagery.

    Attributes:
        job_digest: Hash of the run identity.
        sample_seed: Seed of the order of the random sample.
        title: Title of the report.
        page_fields: The footprint attributes that the report embeds.
    """

    job_digest: str
    sample_seed: int
    title: str | None
    page_fields: list[str]


def resolve_page_fields(field_names: Sequence[str], scene_inputs: SceneInputs) -> list[str]:
    """Find the footprint attributes that `--page-field` names, ignoring case.

    Args:
        field_names: The requested attributes.
        scene_inputs: Opened inputs, whose footprints provide the available attributes.

    Returns:
        The corresponding columns of the buildings layer.

    Raises:
        DmgbenchError: If there are no footprints, or they lack one of `field_names`.
    """
    if not field_names:
        return []
    if scene_inputs.footprints is None:
        raise DmgbenchError("--page-field requires --footprints FILE.")
    features = scene_inputs.footprints.features
    attribute_names = features.attributes.column_names
    column_names = rename_attributes(features.attributes, with_districts=scene_inputs.districts is not None)
    column_by_name = dict(zip(map(str.casefold, attribute_names), column_names, strict=True))
    if unknown_names := [name for name in field_names if name.casefold() not in column_by_name]:
        raise DmgbenchError(
            f"{features.path} has no field named {unknown_names[0]}. "
            f"Specify --page-field as one of: {', '.join(attribute_names) or 'no fields found'}."
        )
    return list(dict.fromkeys(column_by_name[name.casefold()] for name in field_names))


def update_metadata(result: SceneResult, scene_inputs: SceneInputs, run_metadata: RunMetadata) -> SceneResult:
    """Apply the current title, page fields, dates and credits to the result of an earlier invocation of the same job.

    Args:
        result: The stored result.
        scene_inputs: Opened imagery, which provides the current dates and credits.
        run_metadata: Title and page fields of the current invocation.

    Returns:
        The updated result, which equals `result` if nothing has changed.
    """

    def update_scene(stored_scene: SceneInput, current_scene: SceneInput) -> SceneInput:
        return replace(
            stored_scene, dates=current_scene.dates, dated_by=current_scene.dated_by, credit=current_scene.credit
        )

    views = scene_inputs.views
    return replace(
        result,
        title=run_metadata.title,
        page_fields=run_metadata.page_fields,
        pre=update_scene(result.pre, views.pre.to_record()) if result.pre and views.pre else None,
        post=update_scene(result.post, views.primary_pair.post.to_record()),
        passes=[
            replace(acquisition, scene=update_scene(acquisition.scene, post.to_record()))
            for acquisition, post in zip(result.passes, views.posts, strict=False)
        ],
    )
