"""--labels: targets from a table, joined to graphs by id."""
