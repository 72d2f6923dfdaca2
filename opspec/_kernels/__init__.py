"""What a plugin declares of a kernel, and how one kernel is run."""
