"""What devices a host has, what a test needs, and who holds them."""
