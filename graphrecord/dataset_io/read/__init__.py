"""Opening a dataset, and reading its graphs by position."""
