"""Regression models of a reward, fitted to the rows evaluated so far.

`fit.fit_surrogate` is the way in. Shapes: B problems, N rows, H earlier rows, C candidate fits,
D variables and K categories.
"""
