"""Judging a kernel against the user's own reference.

An `example` call has `variations`, made by `values` and `shapes`. For each, the `problem` records
the reference, the kernel responds as a `callee`, and `verdict` judges it. `run` is the loop, and
`diagnosis` explains its failures.
"""
