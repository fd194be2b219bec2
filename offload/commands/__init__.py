"""One module for each command. They import what is heavy inside the command, so that help stays quick."""
