"""Small configs for any architecture of transformers, and inputs that it accepts."""
