"""The `infer` workflow for plain image pairs and xBD directories."""
