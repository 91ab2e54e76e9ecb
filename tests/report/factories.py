"""Factories for synthetic results whose metrics can be computed by hand."""

import math

import msgspec
import numpy as np
import PIL.Image
from msgspec.structs import asdict, replace

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage
from dmgbench.core.events import parse_event_name
from dmgbench.core.model_metadata import ModelCard
from dmgbench.data.degradations import ROBUSTNESS_SUITE
from dmgbench.geo.grid import LON_LAT, transform_points
from dmgbench.metrics.scores import score_tiles
from dmgbench.metrics.timing import add_timing_statistics
from dmgbench.report.benchmark.leaderboard import ResultFile
from dmgbench.results.base import Hardware
from dmgbench.results.evaluation import (
    BuildingCounts,
    Calibration,
    ConfidenceBin,
    DegradedScores,
    EvalResult,
    ModelScores,
    TileCounts,
)
from dmgbench.results.scene import Coverage, DamageCounts, DistrictRow, GridRecord, SceneInput, SceneResult
from dmgbench.results.speed import SpeedResult, Timing

SPECIAL_CHARACTER_NAME = "=1+1 <img src=x onerror=alert(1)></script> $a_b$ | & 100% {{7*7}} \\input{x} Ñandú 東京"
TILE_NAMES = [f"joplin-tornado_{index:08}" for index in range(5)]


def make_tile_counts(tile_name, correct_count, building_count=20):
    """Return counts in which every class has an F1 of `correct_count / 100`.

    Each class has 100 pixels. The incorrect ones are predicted as the next class.
    """
    confusion = [[0] * 5 for _ in DAMAGE_CLASSES]
    for class_index in range(4):
        confusion[class_index][1 + class_index], confusion[class_index][1 + (class_index + 1) % 4] = (
            correct_count,
            100 - correct_count,
        )
    return TileCounts(
        name=tile_name,
        event=parse_event_name(tile_name),
        pixels=10_000,
        building_pixels=(400, 0, 0),
        confusion=confusion,
        buildings=[(building_count, 0, 0)] * 5,
        unclassified_pixels=0,
        label_source="json",
    )


def make_model_scores(model_name, correct_count, tile_names=TILE_NAMES, seen_events=(), **fields):
    """Return scores with an overall score of `0.3 + 0.7 * correct_count / 100`.

    `correct_count` is a scalar, or one value per tile.
    """
    tiles = [
        make_tile_counts(tile_name, int(tile_correct_count))
        for tile_name, tile_correct_count in zip(
            tile_names, np.broadcast_to(correct_count, len(tile_names)), strict=True
        )
    ]
    return score_tile_counts(model_name, tiles, seen_events, **fields)


def score_tile_counts(model_name, tiles, seen_events=(), **fields):
    scores_by_event = {
        event: score_tiles([tile for tile in tiles if tile.event == event], event in seen_events)
        for event in sorted({tile.event for tile in tiles})
    }
    overall_scores = score_tiles(tiles)
    return ModelScores(
        model=model_name, tiles=len(tiles), overall=overall_scores, events=scores_by_event, tile_counts=tiles, **fields
    )


def add_diagnostics(model_scores):
    """Return a copy of `model_scores` with building counts, calibration and robustness results."""
    building_counts = BuildingCounts(true=[0, 25, 25, 25, 25], predicted=[0, 40, 20, 20, 20], false=[0, 2, 0, 0, 1])
    return replace(
        model_scores,
        building_counts=dict.fromkeys(model_scores.events, building_counts),
        calibration=Calibration(ece=0.1, buildings=97, bins=[ConfidenceBin(97, 0.9, 0.8)]),
        robustness=[
            DegradedScores(
                kind=degradation.kind,
                level=degradation.level,
                setting=degradation.setting,
                **asdict(model_scores.overall),
            )
            for degradation in ROBUSTNESS_SUITE
        ],
    )


def make_eval_result(*model_scores, synthetic=False, **fields):
    return EvalResult(
        data="missing-directory",
        synthetic=synthetic,
        results=list(model_scores),
        command=["dmgbench", "eval"],
        **fields,
    )


def make_speed_result(
    throughputs_by_model, cpu="Test CPU", mode="pipeline", device="cpu", timing_fields=None, **fields
):
    """Return timings of two equal samples each. `timing_fields` overrides the fields of every timing."""
    seconds_by_stage = (
        {"decode": 0.1, "prepare": 0.1, "network": 0.6, "decide": 0.1, "write": 0.1} if mode == "pipeline" else {}
    )
    timings = [
        Timing(
            model=model_name,
            mode=mode,
            seconds=[1e6 / throughput] * 2,
            pixels_per_sample=10**6,
            card=ModelCard(name=model_name, device=device),
            stage_seconds_per_megapixel=seconds_by_stage,
        )
        for model_name, throughput in throughputs_by_model.items()
    ]
    timings = [
        add_timing_statistics(replace(timing, **timing_fields or {}), fields.get("price_per_hour"))
        for timing in timings
    ]
    hardware = Hardware(cpu, 4, 2**33, "Linux", [])
    return SpeedResult(hardware=hardware, data=None, synthetic=True, size=(1024, 1024), results=timings, **fields)


def make_result_files(*results):
    return [ResultFile(f"{index}.json", result) for index, result in enumerate(results, 1)]


CRS, LEFT, TOP, PARCEL_SIZE_M = "EPSG:32615", 360_000, 4_100_000, 40
CLASS_CYCLE = (*DAMAGE_CLASSES, Damage.NOT_ASSESSED)
# The building outline, in meters from the parcel origin. Its area is 364 m2.
L_SHAPE = np.array([[10, 10], [30, 10], [30, 24], [24, 24], [24, 30], [10, 30], [10, 10]])


def convert_to_lon_lat(offsets_m):
    """Convert `offsets_m`, in meters east and south of the scene's top left corner, to longitude and latitude."""
    return transform_points(np.reshape(offsets_m, (-1, 2)) * [1, -1] + [LEFT, TOP], CRS, LON_LAT).round(7)


def write_synthetic_scene(output_directory, building_count, districts=(), extra_geometries=()):
    """Write the outputs of a square scene with a red pre image and a blue post image, and return `output_directory`.

    Each parcel has one building, whose class cycles through `CLASS_CYCLE`. Districts are strips of equal width,
    from west to east.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    column_count = max(1, math.ceil(math.sqrt(building_count)))
    side_m = column_count * PARCEL_SIZE_M
    parcel_origins = np.column_stack(np.divmod(np.arange(building_count), column_count)[::-1]) * PARCEL_SIZE_M
    rings = (
        convert_to_lon_lat(parcel_origins[:, None] + L_SHAPE).reshape(-1, len(L_SHAPE), 2).tolist()
        if building_count
        else []
    )
    geometries = [*({"type": "Polygon", "coordinates": [ring]} for ring in rings), *extra_geometries]
    building_rows = []
    for index in range(len(geometries)):
        damage_class = CLASS_CYCLE[index % 5]
        building_rows.append(
            {
                "building_id": index + 1,
                "damage": damage_class.label,
                "reason": None if damage_class else "cloud",
                "confidence": 0.87 if damage_class else None,
                "area_m2": 364,
                "district": districts[index % column_count * len(districts) // column_count]
                if districts
                else "user value",
            }
        )
    _write_geojson(output_directory / "buildings.geojson", building_rows, geometries)
    if districts:
        strip_ring = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * [side_m / len(districts), side_m]
        rings = [convert_to_lon_lat(strip_ring + index * strip_ring[1]).tolist() for index in range(len(districts))]
        district_geometries = [{"type": "Polygon", "coordinates": [ring]} for ring in rings]
        _write_geojson(
            output_directory / "districts.geojson", [{"district": name} for name in districts], district_geometries
        )
    for name, color in (("pre.jpg", (200, 0, 0)), ("post.jpg", (0, 0, 200))):
        PIL.Image.new("RGB", (64, 64), color).save(output_directory / name)

    scene_input = SceneInput(path="scene.tif", files=1, crs=CRS, metres_per_pixel=0.5, dtype="uint8", bands=(1, 2, 3))
    corners = convert_to_lon_lat(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * side_m).tolist()
    bounds = (LEFT, TOP - side_m, LEFT + side_m, TOP)
    counts_by_district = {
        name: _count_buildings([row for row in building_rows if row["district"] == name]) for name in districts
    }
    result = SceneResult(
        model=ModelCard(name="synthetic"),
        pre=scene_input,
        post=scene_input,
        footprints=None,
        grid=GridRecord(
            crs=CRS, width=2 * side_m, height=2 * side_m, metres_per_pixel=0.5, bounds=bounds, corners_lon_lat=corners
        ),
        offset=None,
        coverage=Coverage(seen_km2=side_m**2 / 1e6, hidden_km2={}),
        totals=_count_buildings(building_rows),
        districts=[
            DistrictRow(district_id=district_id, name=name, imaged_share=1, counts=counts)
            for district_id, (name, counts) in enumerate(counts_by_district.items(), 1)
        ],
        warnings=[],
        windows=1,
        windows_resumed=0,
        seconds=1,
    )
    (output_directory / "scene.json").write_bytes(msgspec.json.encode(result))
    return output_directory


def _count_buildings(building_rows):
    counts_by_class = {
        damage.label: sum(row["damage"] == damage.label for row in building_rows) for damage in CLASS_CYCLE
    }
    return DamageCounts(
        classes=counts_by_class,
        not_assessed={"cloud": counts_by_class["not-assessed"]} if counts_by_class["not-assessed"] else {},
    )


def _write_geojson(path, rows, geometries):
    features = [
        msgspec.json.encode({"type": "Feature", "properties": row, "geometry": geometry})
        for row, geometry in zip(rows, geometries, strict=True)
    ]
    path.write_bytes(b'{"type":"FeatureCollection","features":[\n' + b",\n".join(features) + b"\n]}\n")
