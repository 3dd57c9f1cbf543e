"""HTTP routes, metrics and the report page."""
