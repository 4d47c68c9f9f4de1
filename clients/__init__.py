"""Code that runs on a device. It imports the core, and never `fedpriv.strategies`."""
