"""Making skill records."""

from cmfjax.skills.draft import Draft

__all__ = ["Draft"]
