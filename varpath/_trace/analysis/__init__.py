"""Going through a jaxpr with dimensions in place of arrays."""
