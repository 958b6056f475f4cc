"""Runs the user's optimizer on sharded parameters."""
