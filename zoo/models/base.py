"""What the zoo's models share: a config, their origin, and dropout keys that `train()` and `eval()` switch."""

from typing import Any

import jax
from flax import nnx

from zoo.data.tokenizer import Tokenizer
from zoo.models.provenance import Provenance

Key = jax.Array | None


class Model(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, drops: bool) -> None:
        self.config = config
        self.tokenizer: Tokenizer | None = None
        self.provenance = Provenance()
        self.lora: Any = None
        self.deterministic = True
        self.noise = nnx.Rngs(dropout=rngs.dropout()).dropout if drops else None

    def set_view(self, deterministic: bool | None = None) -> None:
        """The switch that `nnx.view` uses.

        Args:
          deterministic: if True, dropout is off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _key(self) -> Key:
        return None if self.deterministic or self.noise is None else self.noise()
