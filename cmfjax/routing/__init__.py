"""Sending each request to the backbone or to one skill."""

from cmfjax.routing.decision import Router, decide
from cmfjax.routing.lanes import Lanes
from cmfjax.routing.policy import Decision
from cmfjax.routing.replies import Reply

__all__ = ["Decision", "Lanes", "Reply", "Router", "decide"]
