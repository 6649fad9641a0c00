"""What the fork server loads: the rig that CRLFLOW_TEST_RIG names, and all that its `warm` asks for."""

import gc
import importlib
import os

# A collection in a child would walk, and so copy, every page that the imports filled.
gc.disable()
importlib.import_module(os.environ["CRLFLOW_TEST_RIG"]).warm()
gc.freeze()
gc.enable()
