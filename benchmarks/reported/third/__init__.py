"""The reports that were collected third."""
