"""The training step, the trainer, and whole runs."""
