"""The names that options can take. Does not import JAX."""

OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon and AdamW"}
SCHEDULES = ("cosine", "wsd")
