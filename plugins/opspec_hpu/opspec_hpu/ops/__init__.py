"""A file for each operator that the bridge has a fused kernel for."""
