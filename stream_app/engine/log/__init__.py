"""The stored formats: records, their versions, and upgraders from the older ones."""
