"""The JSON format, with its text, files and logs."""
