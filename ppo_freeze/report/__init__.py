"""Pictures of a run: the HTML report, its learning curve, and videos of its policy."""
