"""From log text to a root cause."""
