"""Land-cover tiles and their group assignments."""
