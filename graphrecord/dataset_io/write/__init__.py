"""Writing datasets, which are committed atomically."""
