"""Reproducible vLLM integration tests."""
