"""Measures the shape of the work by looking briefly, now and then. `records.shape` says what is stored."""
