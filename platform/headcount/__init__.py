"""Count people in images and videos.

`__init__.pyi` lists the public names. Each is imported on first use, so `import headcount` loads neither Ray nor torch.
"""

import logging

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Without a handler, logging would print warnings to stderr in an application that has not configured it.
logging.getLogger(__name__).addHandler(logging.NullHandler())
