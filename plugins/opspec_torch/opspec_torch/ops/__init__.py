"""Kernels made of PyTorch's own operators. Each module defines one, as `KERNEL`."""
