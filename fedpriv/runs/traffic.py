"""What a run sent, and where rows travel, what dense secure aggregation would have sent."""

from dataclasses import asdict
from typing import Any

from fedpriv.crypto.table_shares import WORD_BYTES
from fedpriv.engine.assembly import row_table_of
from fedpriv.engine.client_half import Site
from fedpriv.engine.simulation_grid import Traffic
from fedpriv.experiment.schema import Experiment


def describe_traffic(experiment: Experiment, site: Site, traffic: Traffic) -> dict[str, Any]:
    described, table = asdict(traffic), row_table_of(experiment, site)
    sampler = experiment.sampling.plugin
    if not sampler.dropout_rate:
        del described["dropouts"]
    if not sampler.straggler_rate:
        del described["late_updates"]
    if table is None:
        del described["bytes_between_servers"]
        return described
    updates, by_formula = traffic.client_updates, table.exchange.layout == "ideal"
    if by_formula:
        up, down = table.bytes_per_turn()
        described |= {"bytes_up": up * updates, "bytes_down": down * updates}
    if updates:
        described["per_user"] = {
            "bytes_up": described["bytes_up"] / updates,
            "bytes_down": described["bytes_down"] / updates,
            # The cheapest dense form: one share is a seed, and keys are not counted.
            "dense_bytes": WORD_BYTES * table.model_size,
            "counted_from": "formula" if by_formula else "messages",
        }
    return described
