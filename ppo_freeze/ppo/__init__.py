"""PPO: its options, advantages and loss, one iteration, and the loop around it."""
