"""Optimization that knows nothing of PPO: the guarded step, optimizers, schedules."""
