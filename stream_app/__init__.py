"""armstream: adaptive experiments on a stream."""
