"""From a bond graph to a 3D geometry. `data.io.conformers.embed_records` is the entry point."""
