"""From a checkpoint into a template."""
