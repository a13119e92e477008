"""Between timm's config.json and a Mixer's config. The shape itself is read from the tensors."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.errors import ZooError
from zoo.hub.tensors import Stored
from zoo.models.config import MixerConfig

CLASS = "MlpMixer"  # stands for the architecture where timm has no name for the shape
SIZES = {(8, 512): "s", (12, 768): "b", (24, 1024): "l"}
ARGUMENTS = {"img_size", "patch_size", "num_blocks", "embed_dim", "mlp_ratio", "num_classes", "in_chans", "nlhb"}


def read_config(theirs: Mapping[str, Any], tensors: Mapping[str, Stored]) -> MixerConfig:
    _check_settings(theirs)
    try:
        if "stem/kernel" in tensors:
            patch, _, _, width = tensors["stem/kernel"].shape
            names = (
                "MixerBlock_0/token_mixing/Dense_0/kernel",
                "MixerBlock_0/channel_mixing/Dense_0/kernel",
                "head/kernel",
            )
            (patches, token_width), (_, hidden), (_, classes) = (tensors[name].shape for name in names)
        else:
            width, _, patch, _ = tensors["stem.proj.weight"].shape
            names = ("blocks.0.mlp_tokens.fc1.weight", "blocks.0.mlp_channels.fc1.weight", "head.weight")
            (token_width, patches), (hidden, _), (classes, _) = (tensors[name].shape for name in names)
    except (KeyError, ValueError) as error:
        raise ZooError(
            f"it holds no MLP-Mixer ({error!r}). For a decoder, give the folder with its config.json."
        ) from None
    return MixerConfig(
        layers=len({match[1] for name in tensors if (match := re.match(r"(?:blocks\.|MixerBlock_)(\d+)", name))}),
        width=width,
        mlp_width=None if hidden == 4 * width else hidden,
        token_width=None if token_width == width // 2 else token_width,
        image_size=math.isqrt(patches) * patch,
        patch_size=patch,
        classes=classes,
    )


def _check_settings(theirs: Mapping[str, Any]) -> None:
    kind, arguments = theirs.get("architecture", CLASS), theirs.get("model_args") or {}
    if not re.fullmatch(rf"mixer_[sbl]\d+_224|{CLASS}", str(kind)):
        raise ZooError(f"the architecture {kind!r} is not implemented; of timm's, only the plain Mixers are.")
    for key in arguments:
        if key not in ARGUMENTS and "drop" not in key and (key, arguments[key]) != ("global_pool", "avg"):
            raise ZooError(f"the model argument {key} = {arguments[key]!r} is not implemented.")
    if (theirs.get("global_pool") or "avg") != "avg":
        raise ZooError(f"global_pool = {theirs['global_pool']!r} is not implemented.")
    for key in ("mean", "std"):
        if (given := (theirs.get("pretrained_cfg") or theirs).get(key, [0.5] * 3)) != [0.5] * 3:
            raise ZooError(f"its images have a {key} of {given}, and only 0.5 is implemented.")


def write_config(config: MixerConfig, classes: Sequence[str] | None) -> dict[str, Any]:
    if config.norm_eps != 1e-6:
        raise ZooError(f"timm's Mixers have a norm_eps of 1e-6, and this one has {config.norm_eps}.")
    # timm multiplies each ratio by the width and rounds down.
    ratios = [
        n / config.width + 1e-9 * (int(n / config.width * config.width) < n)
        for n in (config.token_hidden, config.hidden)
    ]
    arguments = {"img_size": config.image_size, "mlp_ratio": ratios, "num_classes": config.classes}
    if (size := SIZES.get((config.layers, config.width))) and config.patch_size in (16, 32):
        kind = f"mixer_{size}{config.patch_size}_224"
    else:
        kind = CLASS
        arguments |= {"patch_size": config.patch_size, "num_blocks": config.layers, "embed_dim": config.width}
    images = {"input_size": [3, config.image_size, config.image_size], "mean": [0.5] * 3, "std": [0.5] * 3}
    return {
        "architecture": kind,
        "num_classes": config.classes,
        "num_features": config.width,
        "model_args": arguments,
        **({"label_names": list(classes)} if classes else {}),
        "pretrained_cfg": {
            **images,
            "fixed_input_size": True,
            "crop_pct": 1.0,
            "interpolation": "bicubic",
            "num_classes": config.classes,
            "first_conv": "stem.proj",
            "classifier": "head",
        },
    }
