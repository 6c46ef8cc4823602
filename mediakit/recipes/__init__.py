"""A ready `Loader` for each training workload."""

from mediakit.core.arguments import describe as _describe
from mediakit.recipes.classification import video_classes
from mediakit.recipes.detection import detection
from mediakit.recipes.image_classes import image_classes
from mediakit.recipes.masked import masked_video
from mediakit.recipes.robot import robot
from mediakit.recipes.segmentation import segmentation
from mediakit.recipes.speech import speech
from mediakit.recipes.timed_captions import video_text
from mediakit.recipes.chats import vlm_chats
from mediakit.recipes.diffusion import diffusion_folder
from mediakit.recipes.latents import video_latents
from mediakit.recipes.shards import vlm_shards
from mediakit.recipes.web import web_media

__all__ = [
    "detection",
    "diffusion_folder",
    "image_classes",
    "masked_video",
    "robot",
    "segmentation",
    "speech",
    "video_classes",
    "video_latents",
    "video_text",
    "vlm_chats",
    "vlm_shards",
    "web_media",
]

for _name in __all__:
    _describe(globals()[_name])
