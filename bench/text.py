"""Real text that every Python installation has. Random tokens would distort expert routing and accuracy."""

from pydoc_data.topics import topics

PROSE = "\n".join(topics[name] for name in ("types", "compound", "specialnames", "execmodel"))
