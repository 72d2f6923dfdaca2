"""One module an operator, each with a `SUITE`: its cases, honest kernels and faulty ones."""
