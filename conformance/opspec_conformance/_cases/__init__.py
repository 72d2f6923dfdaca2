"""Where cases are made: factors, their combinations, ids and data."""
