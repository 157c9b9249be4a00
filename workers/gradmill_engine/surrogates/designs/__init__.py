"""Evaluated rows together with their policy, in the form that is fastest for their variables."""
