"""What a simulated run's score is set beside: its twins without privacy, and doing without it.

All of it is measured on private rows without noise. It goes to the operator's summary, under
`not_private`, and nowhere else.
"""

__all__: list[str] = []
