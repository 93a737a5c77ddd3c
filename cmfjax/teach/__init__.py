"""The main job: from a model and examples to a gated skill, with a report of the evidence."""

from cmfjax.teach.config import TeachConfig
from cmfjax.teach.pipeline import teach
from cmfjax.teach.preview import dry_run
from cmfjax.teach.work.retraining import replay_training

__all__ = ["TeachConfig", "dry_run", "replay_training", "teach"]
