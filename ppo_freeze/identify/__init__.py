"""Fitting a robot's joints and latency to a log of it, for the command `identify`."""
