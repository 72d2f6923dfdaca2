"""Looking for failing inputs beyond a level's cases, and shrinking what is found."""
