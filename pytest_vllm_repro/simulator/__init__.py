"""Simulated cards: their files, the code that runs inside a build (`guest/`), and what a run may claim."""
