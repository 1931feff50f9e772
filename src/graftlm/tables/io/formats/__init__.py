"""The file formats of tables. A new one is one more file here, which calls `base.register`."""

from graftlm.core.registry import import_submodules

import_submodules(__name__)
