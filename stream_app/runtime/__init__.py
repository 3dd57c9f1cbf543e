"""The shells that run the engine: on Kafka, or embedded on SQLite."""
