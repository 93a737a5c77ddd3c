"""The ways to make a skill. Each is one `Method` with its own settings; `choice` picks one."""
