"""From what the user gave, in Python or on the command line, to all that a job needs."""
