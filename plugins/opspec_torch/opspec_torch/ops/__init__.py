"""PyTorch's own kernels, one module an operator, each kept to the calls where it conforms."""
