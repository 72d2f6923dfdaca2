"""The reports that were collected first."""
