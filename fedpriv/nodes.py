"""What a real node runs: the apps of training and of each query, whatever carries its messages."""

import json
from dataclasses import replace
from functools import cached_property

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv import querying
from fedpriv.aggregation import pairwise
from fedpriv.assembly import node_apps
from fedpriv.engine import wire
from fedpriv.engine.client import BatchedClientApp
from fedpriv.experiment.schema import Experiment
from fedpriv.runs.preparation import prepare_site

_STEPS = "steps"


def query_of(message: Message) -> object | None:
    """Returns what a message gives as its query's name. It is another party's word."""
    return wire.config_of(message).get(querying.QUERY)


class Node:
    """Answers for the client, or the second server, that the context's `partition-id` names.

    All that it must remember is in the context's state, so whoever stores that can restart it.
    """

    def __init__(self, experiment: Experiment, run_id: str) -> None:
        self.experiment, self._run_id = experiment, run_id

    @cached_property
    def apps(self) -> tuple[BatchedClientApp, ClientApp | None]:
        """That of training, and that of any second server."""
        return node_apps(self.experiment, prepare_site(self.experiment), self._run_id)

    def __call__(self, message: Message, context: Context) -> Message:
        experiment = self.experiment
        is_helper = int(context.node_config["partition-id"]) == experiment.population.clients
        if (name := query_of(message)) is not None:
            if is_helper or not isinstance(name, str) or name not in experiment.queries:
                return _declined(message, "The experiment plans no such query for this node.")
            return self._answer_query(name, message, context)
        if not is_helper and message.metadata.message_type == pairwise.KEY_QUERY:
            # Queries need the key too, and come before there is anything to train.
            return pairwise.key_reply(message, context, experiment.population.named_randomness)
        app, helper = self.apps
        return (helper if helper and is_helper else app)(message, context)

    def _answer_query(self, name: str, message: Message, context: Context) -> Message:
        """Each query has records of its own, since every one's round has the number 1."""
        prefix, state = f"{json.dumps(name)} ", context.state
        own = RecordDict({k.removeprefix(prefix): state[k] for k in state if k.startswith(prefix)})
        steps = own.config_records.setdefault(_STEPS, ConfigRecord())
        # However its type is spelled, only one message of a query is answered from the rows.
        step = wire.phase_of(message) if wire.is_query(message) else "answer"
        if step in steps or wire.config_of(message).get(wire.ROUND) != 1:
            return _declined(
                message, f'The query "{name}" has had that step, or has no such round.'
            )
        try:
            app = querying.app_for(self.experiment, message, self._run_id)
        except querying.AbsurdQueryError as error:
            return _declined(message, str(error))
        steps[step] = True
        try:
            with pairwise.lending_key(state, own):
                return app(message, replace(context, state=own))
        finally:
            state.update({prefix + key: record for key, record in own.items()})


def _declined(message: Message, reason: str) -> Message:
    return wire.error_reply(message, wire.CLIENT_DECLINED, reason)
