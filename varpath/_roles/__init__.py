"""What each leaf is for in training, and all that is known of particular optimizers."""
