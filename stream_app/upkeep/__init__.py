"""Keeping a deployment for years: retention, backups and restores."""
