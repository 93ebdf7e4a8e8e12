"""Views of a run, which all read its folder."""
