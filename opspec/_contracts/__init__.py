"""What an operator's contract is made of. The contracts themselves are in `opspec.ops`."""
