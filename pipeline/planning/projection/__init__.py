"""What a model would do on a machine, worked out from its config alone."""

from deltafin_pipe.planning.projection.speed import Compute, Link, Projection, Target, project

__all__ = ["Compute", "Link", "Projection", "Target", "project"]
