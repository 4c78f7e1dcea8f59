"""Conversion between head positions and density maps."""

from typing import TYPE_CHECKING

import lazy_loader  # type: ignore[import-untyped]

if TYPE_CHECKING:
    from headcount.density.maps import density_map as density_map

# Lazy, so that importing `localization` does not import numba.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"maps": ["density_map"]})
