"""Neural networks: one architecture per module, and one training loop for all of them."""
