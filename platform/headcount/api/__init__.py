"""The Python API: one function for each command.

Every function returns a typed result, raises `HeadcountError`, logs through `logging`, and prints nothing.
`__init__.pyi` lists the names. Each is imported on first use, so a command loads only the libraries that it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
