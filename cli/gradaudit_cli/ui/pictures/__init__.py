"""Plots, heat maps and grids. Matplotlib draws the marks, and the page sets their text."""
