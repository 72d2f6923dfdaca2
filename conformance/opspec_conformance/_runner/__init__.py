"""Running cases and scenarios in worker processes."""
