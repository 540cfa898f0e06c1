"""An MJX env whose calls of `mjx.step` and `mjx.forward` are taken by C MuJoCo, on all cores.

The env's own code stays with XLA. `engine` finds the calls in its jaxpr and makes each one of
`calls`, which keeps only the fields that are read. At run time a call goes to a `simulator`, on
the C form of the env's model, which `model` makes.
"""
