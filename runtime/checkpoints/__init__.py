"""Checkpoints: their format, and how ranks write and read them. docs/checkpoints.md describes both."""
