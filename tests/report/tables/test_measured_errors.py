import pytest

from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import ModelCard
from dmgbench.models.catalog import BUILT_IN_CHECKPOINTS
from dmgbench.report.tables.correction import format_measured_errors


@pytest.mark.parametrize("model_name", BUILT_IN_CHECKPOINTS)
def test_built_in_weights_have_measured_errors(model_name):
    error_summary = format_measured_errors(
        ModelCard(name=model_name, weights_sha256=compute_sha256(BUILT_IN_CHECKPOINTS[model_name]))
    )
    assert all(
        word in error_summary
        for word in (model_name, "Hurricane Ida, where 107 were", "Joplin tornado, where 527 were")
    )


@pytest.mark.parametrize("weights_sha256", [None, "0" * 64])
def test_other_weights_do_not_inherit_errors_of_built_in_name(weights_sha256):
    assert "no measurement" in format_measured_errors(ModelCard(name="slim", weights_sha256=weights_sha256))
