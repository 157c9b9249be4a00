"""Regression models of a reward, fitted to the rows evaluated so far."""
