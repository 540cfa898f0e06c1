"""The PPO algorithm, as pure functions that run on the devices. Start with `iteration.py`."""
