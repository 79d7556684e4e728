"""A live run whose times are a trainer's own: each row that it logs is a window, by the same table as for its logs."""
