"""The bytes of the Kafka protocol, behind fetch, write and ends."""
