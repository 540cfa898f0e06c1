"""Pictures of a run: the HTML report, and its learning curve."""

MARK = '<meta name="generator" content="ppo-freeze report">'  # a file that has it may be replaced
