"""Samplers: which frames of a video to read."""

from mediakit.clips.samplers import at_fps, at_times, on_grid, segments, spread, uniform, window

__all__ = ["at_fps", "at_times", "on_grid", "segments", "spread", "uniform", "window"]
