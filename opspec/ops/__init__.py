"""One module an operator, each with a `CONTRACT`. They are found by listing this package."""
