"""Correct and faulty NumPy kernels. They test the suite, and diagnosis compares with them."""
