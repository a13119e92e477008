"""`Trainer`, its step and its optimizers."""
