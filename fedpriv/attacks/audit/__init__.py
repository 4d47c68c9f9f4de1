"""The audit, which tries to refute a claimed epsilon with canaries and with neighbouring inputs."""

__all__: list[str] = []
