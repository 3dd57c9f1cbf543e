"""The public types. Nothing here needs numpy, so the client can import them."""
