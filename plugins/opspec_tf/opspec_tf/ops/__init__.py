"""The kernels named `native`, by operator."""
