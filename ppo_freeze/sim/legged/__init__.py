"""A legged robot that follows velocity commands, described by an MJCF file and a TOML file."""
