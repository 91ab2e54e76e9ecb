"""Adapters for external models: scripts, exported files and Python callables."""
