"""The GPU path: one graph from a frame to the similarities of its candidates, with the gallery on the device."""

from fvedge.runtime.accelerator.fused_extractor import create_extractor, create_matcher
from fvedge.runtime.accelerator.startup_check import create_fused_stage

__all__ = ["create_extractor", "create_fused_stage", "create_matcher"]
