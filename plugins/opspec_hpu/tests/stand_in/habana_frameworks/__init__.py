"""A stand-in for Intel's package, for tests. It says nothing of how a Gaudi behaves."""
