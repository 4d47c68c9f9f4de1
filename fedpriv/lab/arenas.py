"""Turns rows into the records of a game, by an embedding that is fitted on public rows alone."""

from dataclasses import replace

import numpy as np

from fedpriv.arrays import Floats, Indices
from fedpriv.attacks.games import Arena, Rules
from fedpriv.attacks.interface import NotApplicableError
from fedpriv.engine.client_half import Site
from fedpriv.privacy.inputs import SymbolRandomizer, nearest_symbols

_MOST_ROWS = 10_000


def arena_for(rules: Rules, site: Site, *, is_noisy: bool) -> tuple[Arena, Floats, Indices]:
    """Returns what is public, and then the clients' pool: different records, and their labels."""
    data, randomness = site.data, site.randomness.detached("attacker")
    own, public = (
        rows[site.randomness.public("pool").permutation(len(rows))[:_MOST_ROWS]]
        for rows in (data.train_rows, data.test_rows)
    )
    pool, samples = (data.inputs[rows].reshape(len(rows), -1) for rows in (own, public))
    mixing = randomness.public("embedding").normal(pool.shape[1] * rules.features)
    centre, mixing = samples.mean(axis=0), mixing.reshape(-1, rules.features)
    pool, samples = (np.maximum((rows - centre) @ mixing, 0) for rows in (pool, samples))
    deviations = np.where(samples.std(axis=0) > 0, samples.std(axis=0), 1)
    pool, samples = pool / deviations, samples / deviations
    alphabet = samples[_distinct(samples)[: rules.symbols]]
    has_symbols = rules.one_hot or isinstance(rules.randomizer, SymbolRandomizer)
    if has_symbols and len(alphabet) < rules.symbols:
        raise NotApplicableError(
            f"The test rows make an alphabet of {len(alphabet)} only. Lower attacks.symbols."
        )
    if rules.one_hot:
        unit = np.eye(rules.symbols, dtype=np.float32)
        pool, samples = (unit[nearest_symbols(rows, alphabet)] for rows in (pool, samples))
        alphabet = unit
    arena = Arena(
        rules=rules,
        samples=samples,
        alphabet=alphabet,
        classes=data.classes,
        update_is_noisy=is_noisy,
        randomness=randomness,
    )
    pool, samples = arena.unmoved(pool), arena.unmoved(samples)
    kept, samples = _distinct(pool), samples[_distinct(samples)]
    if (fewest := min(len(kept), len(samples))) <= rules.records:
        raise NotApplicableError(
            f"The rows make only {fewest} different records. Set attacks.records below that."
        )
    return replace(arena, samples=samples), pool[kept], data.labels[own[kept]]


def _distinct(records: Floats) -> Indices:
    return np.sort(np.unique(records, axis=0, return_index=True)[1])
