"""Resolves files, directories, URLs and STAC catalogs to georeferenced files, grouped by acquisition."""
