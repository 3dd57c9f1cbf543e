"""The three stages and their records. Nothing here does I/O or reads a clock."""
