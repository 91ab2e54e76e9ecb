"""Folding of batch normalization layers into the preceding convolutions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from dmgbench.models.runtime.output_containers import flatten_outputs


def fold_batch_norms(network: nn.Module, example_inputs: Sequence[Tensor]) -> None:
    """Fold each batch norm into the convolution that feeds only that norm.

    Args:
        network: Network to modify in place. It is set to evaluation mode.
        example_inputs: Small inputs for one forward pass, whose autograd graph identifies the layer pairs.
    """
    replacements_by_norm: dict[nn.Module, nn.Module] = {}
    for conv, norm in _find_conv_norm_pairs(network.eval(), example_inputs):
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        replacements_by_norm[norm] = getattr(norm, "act", nn.Identity())  # timm keeps the activation inside some norms
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if child in replacements_by_norm:
                setattr(parent, name, replacements_by_norm[child])


def _find_conv_norm_pairs(network: nn.Module, example_inputs: Sequence[Tensor]) -> list[tuple[Any, Any]]:
    """Return the (convolution, norm) pairs in which the norm is the only consumer of the convolution's output."""
    conv_output_nodes: dict[nn.Module, set[Any]] = defaultdict(set)
    norm_input_nodes: dict[nn.Module, set[Any]] = defaultdict(set)
    hooks = []
    for layer in network.modules():
        if type(layer) is nn.Conv2d:
            hooks.append(
                layer.register_forward_hook(lambda conv, _, output: conv_output_nodes[conv].add(output.grad_fn))
            )
        elif isinstance(layer, nn.BatchNorm2d):
            hooks.append(
                layer.register_forward_pre_hook(lambda norm, args: norm_input_nodes[norm].add(args[0].grad_fn))
            )
    with torch.enable_grad():
        outputs = network(*(tensor.clone().requires_grad_() for tensor in example_inputs))
    for hook in hooks:
        hook.remove()
    use_counts = _count_node_uses(flatten_outputs(outputs))
    conv_by_nodes = {
        frozenset(nodes): conv
        for conv, nodes in conv_output_nodes.items()
        if all(use_counts[node] == 1 for node in nodes)
    }
    return [
        (conv_by_nodes[frozenset(nodes)], norm)
        for norm, nodes in norm_input_nodes.items()
        if frozenset(nodes) in conv_by_nodes
    ]


def _count_node_uses(outputs: Sequence[Tensor]) -> Counter[Any]:
    use_counts: Counter[Any] = Counter()
    pending_nodes = [output.grad_fn for output in outputs]
    while pending_nodes:
        node = pending_nodes.pop()
        use_counts[node] += 1
        if node is not None and use_counts[node] == 1:
            pending_nodes.extend(input_node for input_node, _ in node.next_functions)
    return use_counts
