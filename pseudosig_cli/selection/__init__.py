"""Robust selection of pseudo-labels, after Rodemann, Jansen, Schollmeyer and Augustin (ISIPTA 2023).

`selector.Selector` is the interface for other packages. `criteria` holds the poster's criteria.
"""
