"""Choose samples by what they show: embeddings, likeness, doubtful labels, a map, and a training run's losses."""

from mediakit.core.arguments import describe as _describe
from mediakit.meaning.losses import Losses
from mediakit.meaning.models import embedding
from mediakit.meaning.scores import label_doubts, layout, likeness

__all__ = ["Losses", "embedding", "label_doubts", "layout", "likeness"]

for _name in __all__:
    _describe(globals()[_name])
