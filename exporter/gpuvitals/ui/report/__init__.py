"""A report for people: in a terminal, as one HTML file, and beside another."""
