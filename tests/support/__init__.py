"""Helpers that the tests, and the programs that they start on ranks, share."""
