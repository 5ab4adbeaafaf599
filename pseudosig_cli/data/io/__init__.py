"""Reading molecules and labels from files, and writing predictions."""
