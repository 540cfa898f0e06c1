"""The check: whether a policy is safe to swap in for another, from pairs of episodes."""
