"""Lets `python -m fedpriv` stand in for the `fedpriv` command."""

from fedpriv.cli.app import main

main()
