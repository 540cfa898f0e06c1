"""What a saved policy does in an env: scores, sweeps and videos."""
