"""Reads georeferenced files as contrast-stretched, co-registered and validated pixels on a common grid."""
