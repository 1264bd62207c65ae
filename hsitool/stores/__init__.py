"""Our kinds of zarr store, and how they come to exist whole or not at all."""
