"""Halay from Python. Import one front end as hvd: torch, keras, tensorflow, jax or numpy."""

from importlib.metadata import version

from halay._run import run as run

__version__ = version("halay")
