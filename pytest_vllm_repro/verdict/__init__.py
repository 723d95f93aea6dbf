"""Bugs, their symptoms, and judging a trial against them."""
