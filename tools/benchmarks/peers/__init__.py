"""cmfjax beside transformers, llama.cpp and cortiq, on one machine in one run."""
