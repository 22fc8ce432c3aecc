"""Does the work of caulk.pth where Python would not read it. `caulk run` puts this on the path."""

import importlib
import importlib.util
import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

if os.environ.get("CAULK", "").strip() not in ("", "0"):
    importlib.import_module("caulk._startup").arm()

# The user's own sitecustomize, which this one hides, still has to run.
_this = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):
    importlib.import_module("sitecustomize")
else:
    sys.modules["sitecustomize"] = _this
