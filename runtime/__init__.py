"""Runs a `Plan`: files, families, decoder, devices, KV cache and scheduler."""
