"""Pictures of a run: the HTML report, its learning curve, and videos of its policy."""

MARK = '<meta name="generator" content="ppo-freeze report">'  # a file that has it may be replaced
