"""Results as people read them: one wording and one effects table, as terminal text and as HTML."""
