"""The `train`, `study` and `adapt` workflows for damage models."""
