"""Settings: their schema, choices, recipes and resolution."""
