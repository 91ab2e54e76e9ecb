"""Location, download and caching of published weights."""
