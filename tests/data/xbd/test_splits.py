from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import XBD_EVENT_HAZARDS
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.splits import find_split, load_named_splits, partition_tiles, select_test_tiles
from dmgbench.data.xbd.tiles import Tile

PAIR_ROLES = (FileRole.PRE_IMAGE, FileRole.POST_IMAGE, FileRole.POST_LABEL)


def build_tiles(event, tile_count, split=None, roles=PAIR_ROLES, first_id=0):
    paths_by_role = {role: [Path("never-opened")] for role in roles}
    return [Tile(f"{event}_{first_id + index:08}", paths_by_role, split) for index in range(tile_count)]


def count_tiles_by_event(tiles):
    return Counter(tile.event for tile in tiles)


def test_random_split_is_80_10_10_per_event():
    partition = partition_tiles(find_split("random"), build_tiles("socal-fire", 100) + build_tiles("palu-tsunami", 20))
    assert count_tiles_by_event(partition.training) == {"socal-fire": 80, "palu-tsunami": 16}
    assert (
        count_tiles_by_event(partition.validation)
        == count_tiles_by_event(partition.test)
        == {"socal-fire": 10, "palu-tsunami": 2}
    )


def test_leave_one_out_splits_remaining_events_90_10():
    partition = partition_tiles(
        find_split("Without-Palu_Tsunami"), build_tiles("socal-fire", 100) + build_tiles("palu-tsunami", 20)
    )
    assert [count_tiles_by_event(subset) for subset in (partition.training, partition.validation, partition.test)] == [
        {"socal-fire": 90},
        {"socal-fire": 10},
        {"palu-tsunami": 20},
    ]


def test_official_splits_follow_directory_names():
    tiles = [
        *build_tiles("socal-fire", 4, "train"),
        *build_tiles("socal-fire", 2, "test", first_id=10),
        *build_tiles("socal-fire", 3, "hold", first_id=20),
        *build_tiles("moore-tornado", 5, "tier3"),
    ]
    assert [len(select_test_tiles(split_name, tiles)) for split_name in ("train", "test", "hold", "tier3")] == [
        4,
        2,
        3,
        5,
    ]
    partition = partition_tiles(find_split("test"), tiles)
    assert {tile.split for tile in partition.training + partition.validation} == {"train", "tier3"}
    assert {tile.split for tile in select_test_tiles("tier1", tiles)} == {"train"}


def test_post_only_tiles_of_held_out_event_are_excluded_from_training():
    post_only_tiles = build_tiles("palu-tsunami", 3, roles=PAIR_ROLES[1:], first_id=10) + build_tiles(
        "socal-fire", 3, roles=PAIR_ROLES[1:], first_id=10
    )
    unlabeled_tiles = build_tiles("woolsey-fire", 3, roles=PAIR_ROLES[:2])
    partition = partition_tiles(
        find_split("without-palu-tsunami"), build_tiles("palu-tsunami", 2) + post_only_tiles + unlabeled_tiles
    )
    assert (count_tiles_by_event(partition.training), partition.validation, len(partition.test)) == (
        {"socal-fire": 3},
        [],
        2,
    )


def test_published_splits_reference_xbd_events():
    splits_by_name = load_named_splits()
    assert all(event in XBD_EVENT_HAZARDS for split in splits_by_name.values() for event in split.test_events)
    assert {*splits_by_name["rescuenet"].test_events} == {
        event for fold in "123" for event in splits_by_name[f"ood-{fold}"].test_events
    }
    assert {*splits_by_name["hafner"].test_events} - {*splits_by_name["gerard"].test_events} == {"nepal-flooding"}


@pytest.mark.parametrize(
    ("split_name", "expected_message"), [("best", "no split 'best'. Use random"), ("ood-2", "moore-tornado or")]
)
def test_unknown_or_empty_split_error_names_cause(split_name, expected_message):
    with pytest.raises(DmgbenchError, match=expected_message):
        select_test_tiles(split_name, build_tiles("socal-fire", 5))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.dictionaries(st.sampled_from(sorted(XBD_EVENT_HAZARDS)), st.integers(1, 25), min_size=1),
    st.sampled_from(["random", "hafner", "ood-1", "without-socal-fire"]),
    st.randoms(),
)
def test_partition_is_disjoint_order_independent_and_stable_under_hold_out(tile_counts_by_event, split_name, rng):
    tiles = [tile for event, tile_count in tile_counts_by_event.items() for tile in build_tiles(event, tile_count)]
    partition = partition_tiles(find_split(split_name), tiles)
    tile_names = [tile.name for tile in partition.training + partition.validation + partition.test]
    assert sorted(tile_names) == sorted(tile.name for tile in tiles)
    rng.shuffle(tiles)
    test_names, held_out_event = {tile.name for tile in partition.test}, tiles[0].event
    assert {tile.name for tile in partition_tiles(find_split(split_name), tiles).test} == test_names
    assert {
        tile.name for tile in partition_tiles(find_split(split_name), tiles, {held_out_event}).test
    } == test_names | {tile.name for tile in tiles if tile.event == held_out_event}
