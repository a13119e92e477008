"""Checkpoints, on top of Orbax. docs/checkpoints.md describes the format."""
