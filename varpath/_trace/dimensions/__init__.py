"""The algebra of dimensions, and what is known of an array in a trace."""
