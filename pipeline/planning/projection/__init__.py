"""What a model would do on a machine, worked out from its config alone."""

from deltafin_pipe.planning.projection.cost import Link, Target
from deltafin_pipe.planning.projection.presets import Compute
from deltafin_pipe.planning.projection.speed import Projection, project

__all__ = ["Compute", "Link", "Projection", "Target", "project"]
