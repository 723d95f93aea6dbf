"""From a Triton kernel's IR to C that computes the same values and checks every address."""
