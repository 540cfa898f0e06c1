"""An exported model as TorchScript. Only this part of the package needs torch."""
