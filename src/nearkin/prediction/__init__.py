"""The only layer in which neighbors become labels, probabilities or values.

`predict` has the entry points. Each takes a search, `weights.VoteParams` and a
`targets.TargetStore`, weights each batch of neighbors (`weights`) and reduces it (`aggregation`).
`cumulative` gives the predictions for every k at once, and `scoring` evaluates predictions.
Nothing here imports scikit-learn.
"""
