"""The image and the demo. Only the Dockerfile goes into the wheel."""
