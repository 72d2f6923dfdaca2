"""Records of training runs, and the comparison of two."""
