"""The errors, and what their messages are made of."""
