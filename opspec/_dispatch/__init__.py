"""Finding plugins, validating a call, and choosing its kernel."""
