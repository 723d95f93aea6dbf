"""Bisection and reduction: pure algorithms over "try this, get a verdict"."""
