"""A skill's next version, made from its traffic and shown to be no worse."""

from cmfjax.improve.review import write_review
from cmfjax.improve.rounds import NoNextVersionError, improve

__all__ = ["NoNextVersionError", "improve", "write_review"]
