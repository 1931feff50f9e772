"""The ways of conditioning an LM. Importing this package imports every file in it, and so registers their methods."""

from graftlm.core.registry import import_submodules

import_submodules(__name__)
