"""Tests of the run identity text, which is a stored format."""

from collections import namedtuple
from dataclasses import make_dataclass
from datetime import UTC, datetime
from enum import IntEnum
from pathlib import PurePosixPath

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench import LandSettings
from dmgbench.core.identity import serialize_identity, serialize_record
from dmgbench.data.urls import Url
from dmgbench.models.external.description import Description
from dmgbench.models.external.script import Script
from dmgbench.models.external.settings import TrainingData
from dmgbench.training.config import TrainingConfig

BUILTIN_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda values: st.lists(values) | st.lists(values).map(tuple) | st.dictionaries(st.text(), values),
    max_leaves=8,
)


@given(BUILTIN_VALUES | st.datetimes(timezones=st.just(UTC)).map(lambda time: time.replace(fold=0)))
def test_builtin_values_serialize_as_their_repr(value):
    assert serialize_identity(value) == repr(value)


@pytest.mark.parametrize(
    ("value", "expected_text"),
    [
        (PurePosixPath("/data/pre.tif"), "PosixPath('/data/pre.tif')"),
        (datetime(2023, 2, 6, tzinfo=UTC), "datetime.datetime(2023, 2, 6, 0, 0, tzinfo=datetime.timezone.utc)"),
        ([np.float32(0.3), np.int64(2), np.True_], "[np.float32(0.3), np.int64(2), np.True_]"),
        ((Url("https://user:secret@example.org/pre.tif?signature=1"),), "(https://example.org/pre.tif,)"),
    ],
)
def test_library_types_have_pinned_text(value, expected_text):
    assert serialize_identity(value) == expected_text


def test_record_text_uses_only_literal_names():
    class RenamedGrid:
        column_count = 3

        @property
        def identity(self):
            return serialize_record("Grid", {"width": self.column_count})

    assert serialize_identity([RenamedGrid()]) == "[Grid(width=3)]"


@pytest.mark.parametrize(
    "value",
    [
        make_dataclass("Point", ["x"])(1),
        namedtuple("Point", "x")(1),
        msgspec.defstruct("Point", ["x"])(1),
        IntEnum("Color", "RED").RED,
        {1},
        np.zeros(1),
        datetime(2023, 2, 6),
    ],
)
def test_unsupported_type_raises_type_error(value):
    with pytest.raises(TypeError, match=type(value).__qualname__):
        serialize_identity({"nested": [(value,)]})


@pytest.mark.parametrize("struct_type", [Description, Script, TrainingData, TrainingConfig, LandSettings])
def test_settings_identity_includes_every_field(struct_type):
    marker_by_field = {name: f"<{name}>" for name in struct_type.__struct_fields__}
    settings = make_dataclass("Settings", marker_by_field, namespace={"identity": struct_type.identity})(
        **marker_by_field
    )

    identity_text = serialize_identity(settings)

    assert [marker for marker in marker_by_field.values() if marker not in identity_text] == []
