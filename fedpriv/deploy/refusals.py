"""All that a site ever says when it will not answer. No word of it depends on the site's data."""

from enum import StrEnum


class Refusal(StrEnum):
    NOT_PINNED = "it has not pinned this bundle"
    AGAINST_POLICY = "the run is against its policy"
    OVER_BUDGET = "the round would exceed its budget"
    REPEATED = "it has answered this round, or the round is not in the plan"
    UNKNOWN_KEY = "a peer's key is not the pinned one"
    DECLINED = "the protocol does not let it answer"
    FAILED = "it failed; its own log has the cause"


class RefusedError(Exception):
    """`detail` is for the site's own log."""

    def __init__(self, refusal: Refusal, detail: str = "") -> None:
        super().__init__(f"{refusal}. {detail}".strip())
        self.refusal = refusal
