"""Guesses the next tokens cheaply, so that one read of the weights can confirm several.

A guess is only ever an input. The model chooses each token as it would alone, and the logits after a guess
are used only if it chose that same token. So speculation cannot change an answer.
"""
