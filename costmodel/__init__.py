"""Clusters, and the seconds and bytes of ops, traffic and whole programs."""
