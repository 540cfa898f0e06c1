"""All that knows ONNX: a graph as a JAX function, and a JAX function as a graph."""
