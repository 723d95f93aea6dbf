"""Translates PTX, NVIDIA's assembly language, into C for the host."""
