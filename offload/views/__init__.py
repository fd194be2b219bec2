"""What the commands draw. Nothing here decides anything."""
