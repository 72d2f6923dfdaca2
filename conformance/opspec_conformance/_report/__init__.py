"""The outcome of a run, as text, JSON, JUnit and HTML."""
