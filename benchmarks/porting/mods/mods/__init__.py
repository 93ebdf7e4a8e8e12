"""Mods around the app and around one handler, and a lifespan on both sides."""
