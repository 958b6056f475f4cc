"""DeepSpeed's optimizers, under their names and with their defaults."""

from . import adam, lamb, lion

__all__ = ["adam", "lamb", "lion"]
