"""Table builders for each result type, and table serializers for each output format."""
