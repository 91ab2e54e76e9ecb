"""Window planning, per-window processing, and aggregation of window results into the buildings of a scene."""
