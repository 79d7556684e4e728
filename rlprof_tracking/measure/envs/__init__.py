"""Envs: their layers, their episodes, and the workers that hold them. Envs are known by their shape."""
