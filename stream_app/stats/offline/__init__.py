"""Intervals and checks for a whole log. docs/analyze.md states the theorems."""
