"""The forms that a weight matrix can take: dense, packed, with an adapter, or streamed."""
