"""Correction of a scene's results from user labels, with estimates of the true damage counts."""

from collections.abc import Mapping
from pathlib import Path

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_accessible
from dmgbench.engine.run_directory import RunDirectory
from dmgbench.geo.labels.label_store import find_label_file
from dmgbench.geo.labels.reader import LabelReader
from dmgbench.results.reader import read_typed_result
from dmgbench.results.scene import (
    SCENE_JSON,
    SceneResult,
)
from dmgbench.workflows.scene.rewrite import rewrite_scene_outputs


def correct_scene(
    out: str | Path,
    labels: str | Path,
    *,
    mapping: Mapping[str, str] | None = None,
    field: str | None = None,
    layer: str | None = None,
) -> SceneResult:
    """Correct the results of `assess_scene` with labels, and estimate the true damage counts.

    The labels are merged with those of earlier calls, and the newest label of a building takes precedence. Unlabelled
    buildings are reclassified if cross-validation shows a significant improvement. The output files are replaced
    together, and layers and columns that the user added to `buildings.gpkg` are retained.

    Args:
        out: Output directory of a completed `assess_scene` run.
        labels: Label file: one that the report saved, a completed `sample.csv`, an edited `buildings.gpkg`, or a
            point or polygon layer.
        mapping: Class for each label value that is not an xBD, Copernicus EMS or UNOSAT class, such as
            `{"collapsed": "destroyed"}`.
        field: Attribute of `labels` that contains the label values. None uses `damage` or a recognized equivalent.
        layer: Layer to read, if the `labels` file has several.

    Returns:
        The updated contents of `scene.json`, including `correction` and `estimates`.

    Raises:
        DmgbenchError: If `out` is locked or has no complete results, `labels` is empty, invalid or from another run,
            or `buildings.gpkg` has unsaved edits or added or deleted rows.
    """
    out = Path(out)
    if not (out / SCENE_JSON).is_file():
        check_accessible(out / SCENE_JSON)
        raise DmgbenchError(
            f"{out} has no {SCENE_JSON}. Specify the output directory of a completed `dmgbench infer` run on "
            "georeferenced scenes. For plain images, run `infer` with --as-scene."
        )
    with RunDirectory(out) as run_directory:
        scene_result = read_typed_result(out / SCENE_JSON, SceneResult)
        new_labels = LabelReader(mapping or {}, field, layer).read(find_label_file(Path(labels), out))
        if not len(new_labels.codes):
            raise DmgbenchError(f"{labels} contains no labels. Fill in or change its damage column, and save it.")
        return rewrite_scene_outputs(run_directory, scene_result, new_labels, mapping or {})
