"""User labels: parsing, matching to buildings, and storage."""
