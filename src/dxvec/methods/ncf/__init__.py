"""Neural collaborative filtering."""

from dxvec.methods.ncf.method import NCF

__all__ = ["NCF"]
