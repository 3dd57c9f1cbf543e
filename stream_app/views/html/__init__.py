"""The report page: HTML and SVG made on the server. Its one script only fetches the page again."""
