"""Errors, paths and redaction, shared by every layer."""
