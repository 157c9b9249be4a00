"""Request bodies as callers write them. `validation` turns these into work."""
