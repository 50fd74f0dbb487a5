"""Explanations of predictions, and audits of the training rows.

`explain` and `audit` read a model only through `model_adapter.ModelAdapter`, which has one
implementation for the estimators and one for the automatic model. `attribution` splits distances
among columns. `suspects` and `advice` evaluate the `audit_data` that an adapter collects.
"""
