"""The input kinds, one file each.

To add one, put a file here that registers a subclass of `base.Encoder`. `number.py` is the shortest example. A user
then picks the kind with `--input COLUMN:KIND`. Only the kinds that `tables/schema/kinds.py` knows are recognised
unasked.
"""

from graftlm.core.registry import import_submodules

import_submodules(__name__)
