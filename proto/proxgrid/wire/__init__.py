"""How records and arrays become bytes and back: the only codec."""
