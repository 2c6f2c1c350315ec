"""Jobs that lose time without one steadily late rank, each beside a run without its fault."""
