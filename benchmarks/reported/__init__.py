"""Wrong kernels from public bug reports, each rebuilt beside a correct twin."""
