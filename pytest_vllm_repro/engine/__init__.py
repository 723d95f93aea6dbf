"""Launching, supervising and talking to engines."""
