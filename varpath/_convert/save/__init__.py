"""From a tree into a checkpoint."""
