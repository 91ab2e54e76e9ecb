"""A model's checksums change with every file that it reads."""

import numpy as np
import pytest

from dmgbench.models.registry import load_model

DESCRIPTION_TOML = (
    'inputs = "six-channels"\ncolours = "rgb"\ndivide_by = 255\noutputs = ["damage"]\nscores = "logits"\n'
)


@pytest.mark.parametrize("location", ["net.data", "w" * 140])
def test_weights_checksum_covers_onnx_external_data(tmp_path, location):
    onnx = pytest.importorskip("onnx")
    onnx_model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> net (float[1,6,H,W] x) => (float[1,5,H,W] y) { y = Conv(x, w) }'
    )
    onnx_model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((5, 6, 1, 1), np.float32), "w"))
    onnx.save(onnx_model, tmp_path / "net.onnx", save_as_external_data=True, location=location, size_threshold=0)
    (tmp_path / "net.toml").write_text(DESCRIPTION_TOML)

    original_card = load_model(tmp_path / "net.onnx").card
    (tmp_path / location).write_bytes(bytes(5 * 6 * 4))
    assert load_model(tmp_path / "net.onnx").card.weights_sha256 != original_card.weights_sha256


def test_script_checksums_cover_weights_directory_and_source_files(tmp_path):
    def write_file_and_load_card(relative_path, text):
        (tmp_path / relative_path).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / relative_path).write_text(text)
        return load_model(tmp_path / "solution.toml").card

    (tmp_path / "run.py").touch()
    (tmp_path / "solution.toml").write_text(
        'command = ["{python}", "run.py", "{pre}", "{post}", "{damage}"]\nweights = "weights"'
    )
    original_card = write_file_and_load_card("weights/fold-1/net.pth", "1")
    assert (
        write_file_and_load_card("out/result.json", "")
        == write_file_and_load_card("weights/.DS_Store", "")
        == original_card
    )
    assert write_file_and_load_card("weights/fold-1/net.pth", "2").weights_sha256 != original_card.weights_sha256
    assert write_file_and_load_card("zoo/unet.py", "").settings_sha256 != original_card.settings_sha256
