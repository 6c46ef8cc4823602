"""mediakit beside its peers, in one run: python benchmarks/run.py [PART ...]"""

import argparse
from importlib.metadata import version
from time import perf_counter

import torch
from archives import archives
from caching import cache, table
from colour import colour
from curation import curation, curation_tuning, cut_speed
from decoded import beyond_memory, decoded
from detection import detection
from engine import engine
from explorer import explorer
from frames import frames
from image import image
from labels import chat
from loader import loader
from meaning import meaning
from prepared import prepared, threads
from qwen import qwen
from release import release
from robot import robot
from scale import scale
from shards import shards
from spans import spans
from speech import speech
from training import training
from video import codecs, layouts, video
from web import web

if __name__ == "__main__":
    # These need both cores. They fork, so they go before decord loads.
    order = [loader, training, detection, robot, speech, decoded, shards, web, engine, threads, cut_speed]
    order += [video, codecs, layouts, prepared, spans, image, frames, archives, colour, chat, qwen]
    order += [cache, table, scale, curation, explorer, meaning, beyond_memory]
    usual = [part.__name__ for part in order]
    parts = {part.__name__: part for part in [*order, release, curation_tuning]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all but the last two by default")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    if set(arguments.parts) - set(parts) or arguments.rounds < 2:
        parser.error(f"the parts are {', '.join(parts)}, and --rounds is at least 2")
    torch.set_num_threads(1)
    print(
        ", ".join(
            f"{name} {version(name)}"
            for name in ("av", "decord", "torchcodec", "spdl", "datasets", "litdata", "pillow", "torch", "transformers")
        )
    )
    for name, part in parts.items():
        if name in (arguments.parts or usual):
            began = perf_counter()
            part(arguments.rounds)
            print(f"\n({name} took {perf_counter() - began:.0f} s)", flush=True)
