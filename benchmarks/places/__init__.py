"""How often a verdict names the right function."""
