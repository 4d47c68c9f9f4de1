"""Moved to `fedpriv.watcher`."""

from fedpriv.watcher import Warnings as Warnings
from fedpriv.watcher import Watcher as Watcher
