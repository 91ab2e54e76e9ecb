"""Accuracy metrics, computed from per-tile confusion counts."""
