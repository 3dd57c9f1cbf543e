"""route: input records in; blocks, watermarks and dead letters out."""
