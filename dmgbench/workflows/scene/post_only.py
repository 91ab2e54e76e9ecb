"""Requirements of a scene run that has no pre scene."""

from collections.abc import Sequence
from datetime import date

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.dates import parse_date
from dmgbench.geo.sources.acquisitions import Acquisition
from dmgbench.models.catalog import MODELS
from dmgbench.models.damage_model import DamageModel
from dmgbench.workflows.scene.inputs import VectorOptions


def validate_post_only_options(model: DamageModel, vector_options: VectorOptions) -> None:
    """Validate that a run without a pre scene is possible.

    Args:
        model: Model that must support post-only input.
        vector_options: Vector file arguments, which must include footprints.

    Raises:
        DmgbenchError: If there are no footprints, or `model` requires a pre image.
    """
    if vector_options.footprints is None:
        raise DmgbenchError(
            "Destroyed buildings cannot be localized without a pre scene. Add --footprints FILE, "
            "or pass a pre scene as the first argument."
        )
    if not model.post_only:
        supported_models = " or ".join(name for name, model_entry in MODELS.items() if model_entry.post_only)
        raise DmgbenchError(
            f"{model.card.name} does not support classification without a pre image. "
            f"Provide a pre scene, or use --model {supported_models} with its default weights."
        )


def validate_post_only_dates(post_acquisitions: Sequence[Acquisition], event_date: str | date | None) -> None:
    """Validate that every file was acquired after the event. Pixel data cannot establish this.

    Args:
        post_acquisitions: Scenes to validate. Items of a STAC catalog have already been selected by the event date.
        event_date: The value of `--event-date`. The day itself counts as after the event.

    Raises:
        DmgbenchError: If `event_date` or the acquisition date of a file is unknown, or a file predates the event.
    """
    scene_files = [
        scene_file
        for acquisition in post_acquisitions
        for scene_file in acquisition.files
        if not (scene_file.date and scene_file.date.by == "stac")
    ]
    # A file's save date may be the export date of older imagery.
    undated_files = [
        scene_file for scene_file in scene_files if scene_file.date is None or scene_file.date.by == "saved"
    ]
    missing_dates = []
    if undated_files:
        hint = "--post-date" if len(post_acquisitions) == 1 else "a date such as 2023-02-07 in each file name"
        missing_dates.append(f"the acquisition date of {undated_files[0].location} ({hint})")
    if scene_files and event_date is None:
        missing_dates.append("the date of the event (--event-date)")
    if missing_dates:
        raise DmgbenchError(
            "Without a pre scene, an image from before the event looks like an undamaged town. "
            f"Specify {' and '.join(missing_dates)}."
        )
    event_day = event_date and parse_date(event_date, "--event-date").date()
    for scene_file in scene_files:
        if scene_file.date and event_day and scene_file.date.time.date() < event_day:
            raise DmgbenchError(
                f"{scene_file.location} is from {scene_file.date}, before the event on {event_day}. "
                "Provide a post-disaster scene, or correct the dates with --post-date or --event-date."
            )
