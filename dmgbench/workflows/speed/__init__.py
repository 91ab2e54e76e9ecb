"""The `speed` workflow, which times each model in a separate process."""
