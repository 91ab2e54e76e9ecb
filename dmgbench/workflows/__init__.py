"""Top-level workflows, one function per command, shared by the CLI and the Python API."""
