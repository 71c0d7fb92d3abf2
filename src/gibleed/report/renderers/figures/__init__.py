"""Figures. `layout` turns a plot specification into a `Scene`, which every output format draws.

`painter` draws a scene on the canvases of `svg` and `png`. Neither imports matplotlib, which would take several times
longer than all the rest. `matplotlib_figure` converts the same scene into a figure that a user can modify.
"""
