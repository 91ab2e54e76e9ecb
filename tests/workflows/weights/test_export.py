import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.models.registry import load_model

pytest.importorskip("onnxscript")


@pytest.fixture(scope="module", params=["fast", "siamese-unet"])
def exported_model(request, tmp_path_factory, run_cli):
    onnx_path = tmp_path_factory.mktemp("export") / "model.onnx"
    cli_result = run_cli("export", request.param, "-o", str(onnx_path))
    assert cli_result.exit_code == 0, cli_result.output
    return request.param, onnx_path


def test_exported_model_matches_native_model(exported_model, tmp_path):
    """All assertions share one test, so that parallel workers do not each repeat the export."""
    model_name, onnx_path = exported_model
    native_model, onnx_model = (
        load_model(model_name, device="cpu", precision="fp32"),
        load_model(onnx_path, device="cpu"),
    )
    pair = generate_pair(3, 200)
    for height, width in ((200, 171), (30, 9)):
        pre_images, post_images = pair.pre[None, :height, :width], pair.post[None, :height, :width]
        (expected_prediction,), (actual_prediction,) = (
            native_model.predict(pre_images, post_images),
            onnx_model.predict(pre_images, post_images),
        )

        assert height < 100 or len(np.unique(expected_prediction.damage)) >= 3
        assert (
            actual_prediction.damage != expected_prediction.damage
        ).sum() <= 2  # tie-breaking depends on CPU rounding
        assert (actual_prediction.buildings != expected_prediction.buildings).sum() <= 2
        pooled_probabilities = avg_pool2d(
            torch.tensor(actual_prediction.probabilities), expected_prediction.stride // actual_prediction.stride
        ).numpy()
        assert (
            np.abs(
                pooled_probabilities
                - expected_prediction.probabilities[:, : pooled_probabilities.shape[1], : pooled_probabilities.shape[2]]
            ).max()
            < 1e-3
        )
    assert onnx_model.trained_on == native_model.trained_on
    assert [output_path.name for output_path in onnx_path.parent.iterdir()] == ["model.onnx"]
    assert b"dmgbench/models" not in onnx_path.read_bytes()

    source_code = "import sys; from dmgbench import load_model; load_model(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", source_code, onnx_path], text=True, timeout=120) == "False\n"

    onnx_path.with_suffix(".toml").write_text(
        'inputs = "six-channels"\ncolours = "rgb"\ndivide_by = 255\noutputs = ["damage"]\nscores = "logits"'
    )
    with pytest.raises(DmgbenchError, match='but inputs = "six-channels" means 1 x float'):
        load_model(onnx_path)


@pytest.mark.parametrize(
    ("model_name", "file_name", "expected_message"),
    [("fast", "m.pt", "ends in .onnx"), ("xview2-5", "m.onnx", "cannot be exported")],
)
def test_unsupported_model_or_suffix_is_rejected(run_cli, tmp_path, model_name, file_name, expected_message):
    cli_result = run_cli("export", model_name, "-o", str(tmp_path / file_name))

    assert cli_result.exit_code == 1
    assert expected_message in cli_result.output
    assert not any(tmp_path.iterdir())
