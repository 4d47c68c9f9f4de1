"""The image and the demo. The demo does not go into the wheel."""
