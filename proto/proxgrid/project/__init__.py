"""An app and its state on disk."""
