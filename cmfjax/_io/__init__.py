"""Files, caches, progress and other hosts: what every package needs to reach outside itself."""
