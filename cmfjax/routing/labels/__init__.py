"""Label skills at run time: a head on φ and on spelling picks an answer, or declines."""
