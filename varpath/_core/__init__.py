"""What every job stands on: errors, paths, leaves, the walk, the index and comparison."""
