"""From raw tables to feature matrices, independently of any search.

One pipeline types every table: a source yields batches of cells (`sources`, `formats`), which pass
through `infer_schema`, `convert_columns`, `infer_roles` and `FeatureEncoder`.
"""
