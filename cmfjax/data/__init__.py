"""Users' prompts and examples: reading, splitting, and the built-in sets."""

from cmfjax.data.columns import Columns
from cmfjax.data.conversations import Conversation
from cmfjax.data.reader import read_examples, read_prompts
from cmfjax.data.rows import Row

__all__ = ["Columns", "Conversation", "Row", "read_examples", "read_prompts"]
