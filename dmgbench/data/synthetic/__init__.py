"""Seeded generators of labeled imagery in the xBD and LoveDA layouts, for use without a dataset download."""
