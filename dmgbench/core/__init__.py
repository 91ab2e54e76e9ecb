"""Core types and utilities: damage classes, predictions, buildings, windows, the model interface, files, hardware."""
