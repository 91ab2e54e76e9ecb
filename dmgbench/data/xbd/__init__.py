"""xBD and datasets in its layout: file names, tiles, labels and splits."""
