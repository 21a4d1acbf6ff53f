"""Halay from Python. Import halay.torch, halay.keras or halay.numpy as hvd."""

from importlib.metadata import version

__version__ = version("halay")
