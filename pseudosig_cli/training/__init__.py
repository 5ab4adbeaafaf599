"""Training: the dataset, the one trainer, and the stages that a recipe combines."""
