"""The inputs of a call, and the sources of its expected values."""
