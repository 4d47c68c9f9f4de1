import numpy as np
import pytest

from fedpriv.attacks.methods.rated_items import by_norm, by_sign, precision
from support import leakage_of

ITEMS, WIDTH, RATED = 1000, 16, 20
POPULARITY = np.arange(1, ITEMS + 1) ** -0.8
RATINGS = {
    "rounds": 1,
    "data": {"name": "ratings", "clients": 120, "items": 2000},
    "model": {"width": 4},
    "sampling": {"clients_per_round": 50},
    "privacy": {"mode": "none"},
    "strategy": {"name": "secemb", "slots": 40},
}
VIEWS = ("client_update", "first_server", "second_server", "both_servers", "aggregate")
ATTACKS = [{"name": "rated-items", "view": view} for view in VIEWS]


def users(count=200, negatives=0):
    """Yields rated items, and an update of norm 1 under the logistic loss."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        rated = generator.choice(ITEMS, RATED, replace=False, p=POPULARITY / POPULARITY.sum())
        unrated = np.setdiff1d(np.arange(ITEMS), rated)
        errors = np.zeros(ITEMS)
        errors[generator.choice(unrated, negatives * RATED, replace=False)] = 1
        errors[rated] = -1
        update = np.outer(errors * generator.uniform(0.3, 0.7, ITEMS), generator.normal(size=WIDTH))
        yield rated, update / np.linalg.norm(update), generator.normal(0, 1.2, update.shape)


def mean_precision(rank, seen, **options):
    return np.mean([precision(rank(seen(u, noise)), rated) for rated, u, noise in users(**options)])


def test_only_noise_on_every_row_hides_the_rated_ones():
    assert mean_precision(by_norm, lambda update, noise: update) == 1
    assert mean_precision(by_norm, lambda update, noise: update + noise * (update != 0)) == 1
    assert mean_precision(by_norm, lambda update, noise: update + noise) < 0.05


def test_sampled_negatives_hide_nothing_from_their_signs():
    assert mean_precision(by_norm, lambda update, noise: update, negatives=4) < 0.25
    assert mean_precision(by_sign, lambda update, noise: update, negatives=4) == 1
    assert precision(by_sign(np.zeros((5, 2))), np.arange(2)) == 0


def test_a_sum_of_50_says_little_of_one_user():
    rated, updates, _ = zip(*users(), strict=True)
    sums = np.reshape(updates, (4, 50, ITEMS, WIDTH)).sum(axis=1).repeat(50, axis=0)
    gains = [
        precision(by_norm(total), own) - precision(by_norm(total - update), own)
        for own, update, total in zip(rated, updates, sums, strict=True)
    ]
    assert 0 < np.mean(gains) < 0.05


def test_one_server_learns_nothing_and_two_learn_everything():
    plain, first, second, both, total = leakage_of(RATINGS, *ATTACKS)
    assert plain["verdict"] == "not applicable"
    for alone in (first, second):
        assert (alone["verdict"], alone["control"]["value"]) == ("inconclusive", 1)
        assert alone["value"] < 0.1 < alone["baseline"]
    assert (both["value"], both["verdict"], both["observer"]) == (
        1,
        "leakage found",
        "colluding servers",
    )
    assert total["users"] == 50
    assert total["value"] < 0.3


def test_a_plain_upload_gives_every_item_away_and_has_no_shares():
    plain, *shares, _ = leakage_of(RATINGS, *ATTACKS, strategy__layout="plain")
    assert (plain["value"], plain["verdict"]) == (1, "leakage found")
    assert {found["verdict"] for found in shares} == {"not applicable"}


def test_a_cohort_of_one_leaks_everything_through_the_sum():
    changes = {"rounds": 10, "sampling__clients_per_round": 1, "strategy__min_cohort": 1}
    assert leakage_of(RATINGS, ATTACKS[-1], **changes)["value"] == 1


def test_the_servers_noise_gives_a_ceiling_against_one_of_them_and_not_against_both():
    privacy = {"mode": "distributed", "epsilon": 1.0}
    both, total = leakage_of(RATINGS, *ATTACKS[3:], privacy=privacy)
    assert (both["value"], both["ceiling"]) == (1, None)
    assert total["value"] < 0.1 < total["ceiling"] < 0.5
    assert total["ceiling_from"]["epsilon"] == pytest.approx(2.15, abs=0.05)
