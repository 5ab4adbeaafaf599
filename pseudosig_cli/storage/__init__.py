"""What pseudosig stores on disk: run directories, models, checkpoints and encoders."""
