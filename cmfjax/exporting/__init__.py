"""Writing a backbone or a skill for transformers, peft or llama.cpp."""
