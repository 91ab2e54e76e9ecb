"""Reading and geometric processing of vector data: footprints and districts."""
