"""An adapter for each framework, which tells the profiler what that framework's functions mean.

Importing this package registers them all. An adapter imports no framework at its top, and of the profiler only
`live.for_adapters`.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
