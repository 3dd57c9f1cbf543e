"""Avro and Protobuf records, read as the JSON that rules' paths go into. The runtime brings the schemas."""
