"""Routing as pure JAX functions. The public names are in `capsjax` itself."""
