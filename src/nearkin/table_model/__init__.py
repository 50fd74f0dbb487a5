"""`TableModel`: the automatic model with its source table, behind most commands."""
