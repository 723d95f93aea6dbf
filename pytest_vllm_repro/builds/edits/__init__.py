"""Builds that are a checkout's or a patch's Python files over a wheel's compiled parts."""
