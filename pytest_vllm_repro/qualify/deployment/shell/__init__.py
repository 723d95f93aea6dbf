"""Follows a shell script to the commands that it starts, without running anything."""
