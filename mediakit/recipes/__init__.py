"""A ready `Loader` for each training workload."""

from mediakit.recipes.chats import vlm_chats
from mediakit.recipes.shards import vlm_shards
from mediakit.recipes.web import video_latents, web_media

__all__ = ["video_latents", "vlm_chats", "vlm_shards", "web_media"]
