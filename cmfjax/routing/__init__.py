"""Sending each request to the backbone or to one skill."""

from cmfjax.routing.decision import Router, decide
from cmfjax.routing.fitting.entry import fit_router
from cmfjax.routing.labelling import label_file
from cmfjax.routing.labels.head import LabelHead, classify
from cmfjax.routing.lanes import Lanes
from cmfjax.routing.policy import Decision
from cmfjax.routing.replies import Reply
from cmfjax.routing.request import Routed, RoutedModel

__all__ = [
    "Decision",
    "LabelHead",
    "Lanes",
    "Reply",
    "Routed",
    "RoutedModel",
    "Router",
    "classify",
    "decide",
    "fit_router",
    "label_file",
]
