"""Means and variances of gradients, in forms that merge across chunks."""
