"""Accuracy: the suite of real data sets, and studies of single options on QM9."""
