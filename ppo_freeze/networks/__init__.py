"""Networks: the base, the residual, plain descriptions of networks, and their dataflow."""
