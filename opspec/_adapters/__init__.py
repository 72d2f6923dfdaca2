"""How opspec reaches a framework's arrays, autograd, graphs and devices."""
