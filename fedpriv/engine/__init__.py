"""One round of federated training: the server, the clients, and the messages between them."""

__all__: list[str] = []
