"""The `tfdist` command. Nothing here imports a framework until a command needs one."""

from tfdist.cli._main import main

__all__ = ["main"]
