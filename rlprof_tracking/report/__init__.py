"""Showing a run: in the terminal, as HTML and as a timeline."""
