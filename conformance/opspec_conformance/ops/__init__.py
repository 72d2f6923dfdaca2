"""One module an operator, each with a `SUITE`: its cases, correct kernels and faulty ones."""
