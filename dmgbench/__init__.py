"""Run, time and score satellite building-damage models. See docs/python-api.md for the public API."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported lazily, which keeps `dmgbench --help` fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
