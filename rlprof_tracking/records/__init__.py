"""What a run stores: windows, metadata, metric keys and the run folder."""
