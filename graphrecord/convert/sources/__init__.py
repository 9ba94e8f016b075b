"""Sources other than protein structures, one per module."""
