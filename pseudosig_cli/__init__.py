"""Molecular property models with honest error bars, from few labels and many 3D molecules."""
