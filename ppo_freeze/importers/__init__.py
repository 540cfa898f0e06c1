"""Other tools' policies, read into our weights and descriptions. `formats.py` lists them."""
