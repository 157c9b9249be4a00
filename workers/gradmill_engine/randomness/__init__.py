"""Seeded random draws, in blocks that do not depend on the device."""
