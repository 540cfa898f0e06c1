"""Behaviour cloning: demonstrations in, a base policy out."""
