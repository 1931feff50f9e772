"""The input kinds, one file each. To add one, put a file here that registers a subclass of `base.Encoder`."""

from graftlm.core.registry import import_submodules

import_submodules(__name__)
