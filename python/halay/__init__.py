"""Halay from Python. Import halay.torch, halay.keras or halay.numpy as hvd."""

from importlib.metadata import version

from halay._run import run as run

__version__ = version("halay")
