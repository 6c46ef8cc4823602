"""Control images that are made from the pictures themselves, once."""

from mediakit.controls.makers import depth, edges, segmentation
from mediakit.controls.stored import generate

__all__ = ["depth", "edges", "generate", "segmentation"]
