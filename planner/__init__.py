"""The search for a sharding, and the plan that records it."""
