"""The `eval` workflow: scoring of models and saved predictions."""
