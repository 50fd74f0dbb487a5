"""Find the outliers of a raw table, and fill its missing cells."""
