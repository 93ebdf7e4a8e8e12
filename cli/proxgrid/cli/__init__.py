"""The commands, the local launcher and the starter apps."""
