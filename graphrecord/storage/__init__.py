"""One interface for local and remote files, and the expansion of user-supplied paths."""
