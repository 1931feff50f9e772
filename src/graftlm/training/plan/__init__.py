"""Every decision of a run, made before any weights load.

`profile` measures the data, `presets` is the table of defaults by task and machine, and `making` turns those and the
user's settings into a `Plan`, which nothing changes afterwards.
"""

from graftlm.training.plan.making import make_plan
from graftlm.training.plan.result import Plan, build
from graftlm.training.plan.schedule import Schedule

__all__ = ["Plan", "Schedule", "build", "make_plan"]
