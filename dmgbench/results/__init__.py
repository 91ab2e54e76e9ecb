"""The result records that commands store, with their reader and writer."""
