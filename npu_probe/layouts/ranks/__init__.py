"""Merges the ranks of a job into what one process would have recorded.

`mesh` finds the pipeline stages and the groups that share a batch, `steps` merges the ranks' records, and `assembly`
puts each value together in one of the `readings` that fit the other run's.
"""
