"""Scripts that render the images in docs/images."""
