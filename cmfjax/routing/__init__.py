"""Sending each request to the backbone or to one skill."""

from cmfjax.routing.decision import Router, decide
from cmfjax.routing.lanes import Lanes, Reply
from cmfjax.routing.policy import Decision

__all__ = ["Decision", "Lanes", "Reply", "Router", "decide"]
