"""Rendering of results as tables, images and HTML pages."""
