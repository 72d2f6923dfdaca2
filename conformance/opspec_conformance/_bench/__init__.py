"""`opspec bench`: kernels timed beside their framework's own."""
