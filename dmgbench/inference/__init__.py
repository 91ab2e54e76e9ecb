"""The inference path that pairs, directories, scenes and `eval` share: preprocess, network, postprocess."""
