"""The interactive HTML report of a scene assessment."""
