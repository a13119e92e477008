"""The models, their configs and the registry of names."""
