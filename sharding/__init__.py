"""Meshes, presets and layouts. Knows no model."""

from typing import TYPE_CHECKING

from zoo.runtime import lazy

__all__ = ["Layout", "Placement", "Preset"]

if TYPE_CHECKING:
    from zoo.sharding.layout import Layout, Placement
    from zoo.sharding.presets import Preset
else:
    __getattr__ = lazy.attributes(__name__, {"Layout": "layout", "Placement": "layout", "Preset": "presets"})
