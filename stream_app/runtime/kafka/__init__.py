"""Everything that knows Kafka or Faust."""
