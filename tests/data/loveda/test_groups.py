import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.loveda.groups import read_groups
from dmgbench.data.loveda.tiles import normalize_land_tile_name


@pytest.mark.parametrize(
    ("csv_text", "encoding"),
    [
        ("tile,group\n7,São Paulo\n8,hills\n9,hills\n", "utf-8"),
        ("Tile;Group\r\n7;São Paulo\r\n8;hills\r\n9;Hills\r\n;\r\n", "utf-8"),
        ("tile;group;area, km2\n7;São Paulo;1,5\n8;hills;2,5\n9;hills;0,5\n", "utf-8"),
        ("GROUP\tTILE\nSão Paulo\t7\nhills\t8\nhills\t9", "utf-16"),
        ('Survey, May\n\nnote, tile, group\n"a, b", 007, São  Paulo \n,8.0,hills\n,Val\\9.PNG,hills\n', "utf-8-sig"),
    ],
)
def test_csv_dialects_and_encodings_parse_identically(tmp_path, csv_text, encoding):
    (path := tmp_path / "groups.csv").write_bytes(csv_text.encode(encoding))

    groups_by_tile = {normalize_land_tile_name(tile): group for tile, group in read_groups(path).items()}

    assert groups_by_tile == {"7": "São Paulo", "8": "hills", "9": "hills"}


@pytest.mark.parametrize(
    ("csv_text", "expected_message"),
    [
        ("7,urban\n", "no header"),
        ("tile,group\n", "lists no tiles"),
        ("tile,group\n7,\n", "line 2: the row has only '7'"),
        ("tile,group\n7,urban\n7.png,rural\n", "line 3: tile 7.png is in both urban and rural"),
        ("tile,group\n7,Wuhan, north\n", "line 2 has more cells"),
    ],
)
def test_invalid_csv_error_names_cause(tmp_path, csv_text, expected_message):
    (path := tmp_path / "groups.csv").write_text(csv_text)

    with pytest.raises(DmgbenchError, match=expected_message):
        read_groups(path)


def test_non_utf8_text_is_rejected_only_in_required_columns(tmp_path):
    (path := tmp_path / "groups.csv").write_text("tile,group,note\n7,coast,à côté\n", "cp1252")
    assert read_groups(path) == {"7": "coast"}

    path.write_text("tile,group\n7,São Paulo\n", "cp1252")
    with pytest.raises(DmgbenchError, match="line 2: the text is not UTF-8"):
        read_groups(path)
