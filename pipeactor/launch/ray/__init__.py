"""Ranks on a Ray cluster. Ray itself is imported only when a pipeline starts."""

from pipeactor.launch.ray.launcher import Ray

__all__ = ["Ray"]
