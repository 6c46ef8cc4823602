"""Images, video and chats to PyTorch training batches. Names load on first use, so importing is cheap."""

__version__ = "0.3.0"

import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mediakit.viz.charts import chart as chart
    from mediakit.viz.marks import Marks as Marks
    from mediakit.viz.dry_run import check as check
    from mediakit.viz.explorers import explore as explore
    from mediakit import clips as clips
    from mediakit import controls as controls
    from mediakit import meaning as meaning
    from mediakit import recipes as recipes
    from mediakit.batching.collate import Collate as Collate
    from mediakit.core.audio import Audio as Audio
    from mediakit.core.batch import Batch as Batch
    from mediakit.core.clip import Clip as Clip
    from mediakit.core.errors import Filtered as Filtered
    from mediakit.core.errors import MediaError as MediaError
    from mediakit.core.targets.maps import ClassMap as ClassMap
    from mediakit.core.targets.maps import Depth as Depth
    from mediakit.core.targets.way_back import WayBack as WayBack
    from mediakit.core.targets.rows import keep_objects as keep_objects
    from mediakit.core.notes import Notes as Notes
    from mediakit.core.step import Step as Step
    from mediakit.core.geometry import Placement as Placement
    from mediakit.sources.sequence import from_sequence as from_sequence
    from mediakit.sources.stream import from_stream as from_stream
    from mediakit.core.facts import Facts as Facts
    from mediakit.core.timeline import Selection as Selection
    from mediakit.core.timeline import Timeline as Timeline
    from mediakit.decode.audio.audio import read_audio as read_audio
    from mediakit.decode.image.image import read_image as read_image
    from mediakit.decode.probing import probe as probe
    from mediakit.decode.video.registry import register_reader as register_reader
    from mediakit.decode.video.video import Video as Video
    from mediakit.data.dataset import Dataset as Dataset
    from mediakit.engine.loader import Loader as Loader
    from mediakit.data.mixing import mix as mix
    from mediakit.data.reports.report import Report as Report
    from mediakit.sources.layouts.coco import from_coco as from_coco
    from mediakit.sources.layouts.config import from_toml as from_toml
    from mediakit.sources.layouts.kohya import from_kohya as from_kohya
    from mediakit.sources.layouts.yolo import from_yolo as from_yolo
    from mediakit.sources.chats import from_chats as from_chats
    from mediakit.sources.folder import from_folder as from_folder
    from mediakit.sources.items import from_items as from_items
    from mediakit.steps.normalize import Normalize as Normalize
    from mediakit.stored.statistics import statistics as statistics
    from mediakit.sources.lerobot import from_lerobot as from_lerobot
    from mediakit.sources.mixture import from_mixture as from_mixture
    from mediakit.sources.shards import from_shards as from_shards
    from mediakit.sources.table import from_table as from_table
    from mediakit.steps.augment import Augment as Augment
    from mediakit.steps.bucket import Bucket as Bucket
    from mediakit.steps.bucket import bucket_size as bucket_size
    from mediakit.steps.captions import Captions as Captions
    from mediakit.steps.chat import Chat as Chat
    from mediakit.core.mp4_writer import Encode as Encode
    from mediakit.stored.folder.folder import write_folder as write_folder
    from mediakit.stored.episodes.writing import write_lerobot as write_lerobot
    from mediakit.steps.random_crop import RandomResizedCrop as RandomResizedCrop
    from mediakit.stored.measures.measuring import measure as measure
    from mediakit.data.duplicates.finding import duplicates as duplicates
    from mediakit.steps.shots import Shots as Shots
    from mediakit.steps.crop_bars import CropBars as CropBars
    from mediakit.steps.companions import Companions as Companions
    from mediakit.steps.decode import Decode as Decode
    from mediakit.steps.encoder import Encoder as Encoder
    from mediakit.steps.fetch import Fetch as Fetch
    from mediakit.steps.preference import Preference as Preference
    from mediakit.steps.quality import Quality as Quality
    from mediakit.steps.tokenize import Tokenize as Tokenize
    from mediakit.stored.cache.cache import cache as cache
    from mediakit.stored.update.own_stores import Store as Store
    from mediakit.stored.update.own_stores import update as update
    from mediakit.io.files_read import depends_on as depends_on
    from mediakit.stored.shards.shards import write_shards as write_shards
    from mediakit.tokens.byte_level import byte_tokenizer as byte_tokenizer
    from mediakit.tokens.encode import encode_chat as encode_chat
    from mediakit.viz.views import show as show
    from mediakit.steps.masks import MaskPatches as MaskPatches
    from mediakit.steps.speech.speech import Speech as Speech
    from mediakit.steps.subtitles import Subtitles as Subtitles
    from mediakit.steps.transforms.sound import AddNoise as AddNoise
    from mediakit.steps.transforms.sound import Gain as Gain
    from mediakit.steps.transforms.sound import SpecAugment as SpecAugment
    from mediakit.steps.transforms.sound import Speed as Speed
    from mediakit.steps.chunks import Chunks as Chunks
    from mediakit.clips.views import Views as Views
    from mediakit.core.span import Span as Span
    from mediakit.core.rendering import Rendering as Rendering
    from mediakit.steps.pixels import PixelBudget as PixelBudget
    from mediakit.training.lightning import LightningData as LightningData
    from mediakit.training.checks import check_model as check_model
    from mediakit.training.trainer import TrainerMixin as TrainerMixin

_HOMES = {
    "Audio": "core.audio",
    "AddNoise": "steps.transforms.sound",
    "Augment": "steps.augment",
    "Gain": "steps.transforms.sound",
    "Batch": "core.batch",
    "Bucket": "steps.bucket",
    "Captions": "steps.captions",
    "Chat": "steps.chat",
    "Chunks": "steps.chunks",
    "ClassMap": "core.targets.maps",
    "Clip": "core.clip",
    "Collate": "batching.collate",
    "Companions": "steps.companions",
    "CropBars": "steps.crop_bars",
    "Dataset": "data.dataset",
    "Decode": "steps.decode",
    "Depth": "core.targets.maps",
    "Encode": "core.mp4_writer",
    "Encoder": "steps.encoder",
    "Facts": "core.facts",
    "Fetch": "steps.fetch",
    "Filtered": "core.errors",
    "LightningData": "training.lightning",
    "Loader": "engine.loader",
    "Marks": "viz.marks",
    "MaskPatches": "steps.masks",
    "MediaError": "core.errors",
    "Normalize": "steps.normalize",
    "Notes": "core.notes",
    "PixelBudget": "steps.pixels",
    "Placement": "core.geometry",
    "Preference": "steps.preference",
    "Quality": "steps.quality",
    "RandomResizedCrop": "steps.random_crop",
    "Rendering": "core.rendering",
    "Report": "data.reports.report",
    "Selection": "core.timeline",
    "Shots": "steps.shots",
    "Span": "core.span",
    "Step": "core.step",
    "Store": "stored.update.own_stores",
    "SpecAugment": "steps.transforms.sound",
    "Speech": "steps.speech.speech",
    "Speed": "steps.transforms.sound",
    "Subtitles": "steps.subtitles",
    "Timeline": "core.timeline",
    "Tokenize": "steps.tokenize",
    "TrainerMixin": "training.trainer",
    "Video": "decode.video.video",
    "Views": "clips.views",
    "WayBack": "core.targets.way_back",
    "bucket_size": "steps.bucket",
    "byte_tokenizer": "tokens.byte_level",
    "cache": "stored.cache.cache",
    "chart": "viz.charts",
    "check": "viz.dry_run",
    "check_model": "training.checks",
    "clips": "clips",
    "controls": "controls",
    "meaning": "meaning",
    "depends_on": "io.files_read",
    "duplicates": "data.duplicates.finding",
    "encode_chat": "tokens.encode",
    "explore": "viz.explorers",
    "from_chats": "sources.chats",
    "from_coco": "sources.layouts.coco",
    "from_folder": "sources.folder",
    "from_items": "sources.items",
    "from_kohya": "sources.layouts.kohya",
    "from_lerobot": "sources.lerobot",
    "from_mixture": "sources.mixture",
    "from_sequence": "sources.sequence",
    "from_shards": "sources.shards",
    "from_stream": "sources.stream",
    "from_table": "sources.table",
    "from_toml": "sources.layouts.config",
    "from_yolo": "sources.layouts.yolo",
    "keep_objects": "core.targets.rows",
    "measure": "stored.measures.measuring",
    "mix": "data.mixing",
    "probe": "decode.probing",
    "read_audio": "decode.audio.audio",
    "read_image": "decode.image.image",
    "recipes": "recipes",
    "register_reader": "decode.video.registry",
    "show": "viz.views",
    "statistics": "stored.statistics",
    "update": "stored.update.own_stores",
    "write_folder": "stored.folder.folder",
    "write_lerobot": "stored.episodes.writing",
    "write_shards": "stored.shards.shards",
}
__all__ = list(_HOMES)
_undescribed = {name: f"mediakit.{home}" for name, home in _HOMES.items() if home != name}


def _describe_loaded() -> None:
    """Not only the name that was asked for: `mk.from_folder` gives a `Dataset`, whose methods need their help too."""
    from mediakit.core.arguments import describe

    for name, home in list(_undescribed.items()):
        if (thing := getattr(sys.modules.get(home), name, None)) is not None:
            _undescribed.pop(name, None)
            with suppress(Exception):  # help must not stop a run, as when an upgrade has replaced the source
                describe(thing)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mediakit' has no attribute {name!r}")
    module = import_module(f"mediakit.{_HOMES[name]}")
    _describe_loaded()
    return module if _HOMES[name] == name else getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
