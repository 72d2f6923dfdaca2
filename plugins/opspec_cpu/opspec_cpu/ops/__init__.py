"""The kernels, one module or package an operator. Importing one imports Numba."""
