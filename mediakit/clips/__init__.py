"""Samplers: which frames of a video to read, or which part of a sound."""

from mediakit.core.arguments import describe as _describe
from mediakit.clips.by_seconds import seconds
from mediakit.clips.samplers import at_fps, at_times, on_grid, segments, spread, uniform, window

__all__ = ["at_fps", "at_times", "on_grid", "seconds", "segments", "spread", "uniform", "window"]

for _name in __all__:
    _describe(globals()[_name])
