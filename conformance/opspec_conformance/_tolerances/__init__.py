"""Where tolerances come from: the error model, and the rules that apply its bounds."""
