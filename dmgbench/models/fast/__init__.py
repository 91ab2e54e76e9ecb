"""The `fast` and `slim` networks and their weights."""
