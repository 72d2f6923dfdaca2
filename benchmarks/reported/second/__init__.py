"""Reports that were collected after the first had been scored, and their kinds mended."""
