"""Run a language model that is too big for your GPU."""
