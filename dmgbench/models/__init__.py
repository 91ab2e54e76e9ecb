"""Damage models and the registry that loads them by name."""
