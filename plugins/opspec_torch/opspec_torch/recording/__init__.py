"""Recording a PyTorch function, and playing it back in float64.

`capture` writes a `tape`, with composite operators replaced by their `expansions`. `playback`
runs a tape exactly, `simulation` with rounding errors, `ties` with its ties broken, and `changes`
with one mistake.
"""
