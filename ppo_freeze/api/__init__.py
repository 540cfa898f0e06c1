"""The public functions: one for each command, and Brax's `train`.

A function takes its command's flags as keywords, and objects where a flag takes a name.
"""
