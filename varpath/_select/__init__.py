"""Which leaves, and which of their elements, a call is about."""
