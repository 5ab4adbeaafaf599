"""Prediction with trained models: ensembles, their correction, calibration and applicability."""
