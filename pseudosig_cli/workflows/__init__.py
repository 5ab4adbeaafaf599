"""The commands from end to end, between the public API and the packages that do the work."""
