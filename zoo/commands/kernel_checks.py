"""For `zoo verify`: a model's fused kernels against their plain forms, at the model's own shapes."""

from collections.abc import Iterator
from typing import Any

from flax import nnx

from zoo.kernels import choice, trials
from zoo.layers.attention import Attention
from zoo.layers.experts import Experts
from zoo.layers.stacks import kinds_of, stacks_in
from zoo.models.base import Model
from zoo.models.decoder import Decoder
from zoo.sharding.variables import layout_of

LONGEST = 4096  # unless a length is asked for; the plain form's memory grows with its square


def check_kernels(model: nnx.Module, seq_len: int | None) -> list[dict[str, Any]]:
    """`model` may be abstract. A kernel that a run would fall back from is listed too."""
    if seq_len is None:
        is_image_model = isinstance(model, Model) and not isinstance(model, Decoder)
        own = model.config.seq_len if isinstance(model, Decoder) else LONGEST
        seq_len = model.spec.tokens() if is_image_model else min(own, LONGEST)  # type: ignore[attr-defined]
    mesh = layout_of(model).mesh
    checked = dict.fromkeys(_trials(model, seq_len))
    return [{"kernel": str(trial), **trials.shared_verdict(trial, mesh)._asdict()} for trial in checked]


def _trials(model: nnx.Module, seq_len: int) -> Iterator[trials.Trial]:
    kinds = [kind for blocks in stacks_in(model).values() for kind in kinds_of(blocks)]
    for part in (*kinds, model):
        for _, layer in nnx.iter_modules(part):
            if isinstance(layer, Attention):
                for packed in (False, True) if layer.mask.causal else (False,):
                    need = layer._need(seq_len, training=False, packed=packed)
                    yield from (choice.Trial(name, need) for name in layer._choice(need).tried)
            elif isinstance(layer, Experts) and (trial := layer._choice().tried):
                yield trial
