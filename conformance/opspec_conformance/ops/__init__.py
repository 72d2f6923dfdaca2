"""One module an operator, each with its `CASES` and its `CORRECT` kernels."""
