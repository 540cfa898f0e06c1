"""Policies and critics: calling them, their observations, the base and the residual."""
