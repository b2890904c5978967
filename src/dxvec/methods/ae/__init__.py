"""The denoising autoencoder."""

from dxvec.methods.ae.method import AE

__all__ = ["AE"]
