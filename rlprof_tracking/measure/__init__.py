"""Taking measurements: spans, patches, env layers, workers, CPU, GPU and ranks."""
