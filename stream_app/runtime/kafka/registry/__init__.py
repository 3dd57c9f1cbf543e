"""Gets the schemas that route lacks from a schema registry."""
