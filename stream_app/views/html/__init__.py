"""The report page: HTML and SVG made on the server, with no script and nothing to fetch."""
