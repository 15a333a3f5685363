"""Summaries, diffs and `assert_close`."""
