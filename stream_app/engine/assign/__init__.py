"""assign: shard logs in; decisions and tallies out."""
