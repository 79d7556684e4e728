"""Pure functions from records or arrays to figures, findings, comparisons and plans."""
