"""How options are declared and parsed, and those of `train`. Nothing here is slow to import."""
