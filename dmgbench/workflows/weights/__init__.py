"""The `download`, `export` and `quantise` workflows, which fetch or convert model files."""
