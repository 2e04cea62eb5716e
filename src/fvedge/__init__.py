"""Finger-vein recognition for access-control devices. `fvedge.runtime` is the library that a device embeds."""
