"""Safetensors files, their shards and their index."""
