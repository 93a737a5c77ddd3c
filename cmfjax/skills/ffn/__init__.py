"""Skills that replace the FFNs of some layers. cortiq runs these."""
