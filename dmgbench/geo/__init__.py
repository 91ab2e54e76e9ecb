"""Georeferenced scenes: input, co-registration, buildings, districts and map output. These modules load GDAL."""
