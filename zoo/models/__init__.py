"""The decoder, the registry, and one file for each architecture. These names are what a new architecture is made of."""

from typing import TYPE_CHECKING

from zoo.runtime import lazy

__all__ = [
    "Architecture",
    "Decoder",
    "DecoderConfig",
    "DecoderSpec",
    "Link",
    "LlamaMapping",
    "Names",
    "Recipe",
    "Size",
    "TransformersMapping",
    "config_of",
    "register_architecture",
]

if TYPE_CHECKING:
    from zoo.models.architecture import Architecture, Recipe, Size
    from zoo.models.config import DecoderConfig
    from zoo.models.decoder import Decoder
    from zoo.models.links import Link, Names
    from zoo.models.llama import LlamaMapping
    from zoo.models.mapping import TransformersMapping
    from zoo.models.registry import config_of, register_architecture
    from zoo.models.specs import DecoderSpec
else:
    __getattr__ = lazy.attributes(
        __name__,
        {
            "Architecture": "architecture",
            "Decoder": "decoder",
            "DecoderConfig": "config",
            "DecoderSpec": "specs",
            "Link": "links",
            "LlamaMapping": "llama",
            "Names": "links",
            "Recipe": "architecture",
            "Size": "architecture",
            "TransformersMapping": "mapping",
            "config_of": "registry",
            "register_architecture": "registry",
        },
    )

    def __dir__() -> list[str]:
        return __all__
