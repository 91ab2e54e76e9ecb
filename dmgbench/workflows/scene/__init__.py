"""The `infer` workflow for georeferenced scenes, and the `correct` workflow."""
