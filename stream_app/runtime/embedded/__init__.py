"""One process, with the logs in SQLite."""
