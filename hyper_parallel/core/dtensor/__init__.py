"""Meshes, layouts and the distributed tensor."""
