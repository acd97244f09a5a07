"""Makes `_launch` the main module.

LightLLM builds the model in a spawned process. That imports its parent's main module first, unless it is a `__main__`.
"""

import runpy

runpy.run_module(f"{__package__}._launch", run_name="__main__", alter_sys=True)
