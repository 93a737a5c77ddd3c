"""Label skills at run time: a head on the router's own pass picks an answer, or declines."""
