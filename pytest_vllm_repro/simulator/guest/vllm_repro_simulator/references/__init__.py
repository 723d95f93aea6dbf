"""What compiled kernels compute, written from their contracts with torch's CPU operators."""
