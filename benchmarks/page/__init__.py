"""docs/benchmarks.md and the README's figures, rendered from the JSON files in docs/: `python -m benchmarks.page`."""
