"""Trees of weights: naming, selecting, splitting, rearranging and loading their leaves."""
