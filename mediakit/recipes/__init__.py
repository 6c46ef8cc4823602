"""A ready `Loader` for each training workload."""

from mediakit.recipes.chats import vlm_chats

__all__ = ["vlm_chats"]
