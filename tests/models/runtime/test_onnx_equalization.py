import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dmgbench.models.runtime.onnx_calibration import Int8Calibration
from dmgbench.models.runtime.onnx_graph import trace_to_onnx
from dmgbench.models.runtime.onnx_session import import_onnxruntime

pytest.importorskip("onnxscript")


class BranchingNetwork(nn.Module):
    """Has shared weights, a residual sum, concatenations, a nonlinear gate and a channel slice."""

    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.mix, self.gate, self.head = nn.Conv2d(8, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(6, 2, 1)
        self.stem.weight.data *= torch.tensor([1.0, 5, 25, 100]).view(4, 1, 1, 1)

    def forward(self, pre, post):
        pre_features, post_features = (F.max_pool2d(self.stem(image).relu(), 2) for image in (pre, post))
        mixed_features = self.mix(
            torch.cat([pre_features + self.block(pre_features), (post_features - pre_features).abs()], 1)
        ).relu()
        return self.head(torch.cat([mixed_features, self.gate(mixed_features).sigmoid()[:, 1:3]], 1))


@torch.no_grad()
def test_equalization_rescales_weights_and_preserves_outputs():
    from dmgbench.models.runtime.onnx_equalization import equalize_and_round_convs, list_supported_convs

    torch.manual_seed(0)
    network, inputs = BranchingNetwork(), {name: torch.randn(1, 3, 16, 16) for name in ("pre", "post")}
    onnx_model = trace_to_onnx(network, inputs, (), ["scores"])
    calibration = Int8Calibration(dict.fromkeys(convs := list_supported_convs(network), 1))
    with calibration.record_activations():
        expected = network(**inputs)

    equalize_and_round_convs(onnx_model.graph, convs, calibration, {node.name for node in onnx_model.graph.node})

    stem_node = next(node for node in onnx_model.graph.node if node.op_type == "Conv")
    onnx_model.graph.output.add(name=stem_node.output[0])
    session = import_onnxruntime().InferenceSession(onnx_model.SerializeToString())
    actual, stem_output = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=1e-3, atol=1e-3)
    assert stem_output.max() < 3 < 100 < network.stem(inputs["pre"]).max()
