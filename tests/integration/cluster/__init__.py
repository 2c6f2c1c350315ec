"""A package, so that the node is stopped after the last test of this folder."""
