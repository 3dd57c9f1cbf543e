"""Recomputes what a deployment published from its logs, with the code that produced it."""
