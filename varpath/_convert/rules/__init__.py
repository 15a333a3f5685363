"""The rules of a conversion, and the blocks that they pair."""
