"""Writers and readers for the output files of a scene run."""
