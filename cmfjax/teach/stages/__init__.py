"""The stages that every method shares. Any of them may be killed and run again."""
