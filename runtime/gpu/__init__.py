"""Runs a plan's share on a GPU."""
