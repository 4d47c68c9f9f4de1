"""What a run's summary records about how its noise was made and its updates were sent."""

from typing import Any

from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.settings import PrivacySettings


def describe_parts(privacy: PrivacySettings, plan: PrivacyPlan) -> dict[str, Any]:
    described: dict[str, Any] = {"exact_noise": plan.noise_is_exact}
    if correlation := plan.protocol.correlation:
        described["server_noise"] = {
            "name": privacy.server_noise,
            "window": len(correlation.weights),
            "groups": correlation.separation,
            "max_participations": correlation.max_participations,
            "sensitivity": correlation.sensitivity(),
        }
    if privacy.population:
        described["population"] = privacy.population
    if plan.encoder:
        described["encoder"] = {"name": privacy.encoder, "options": plan.encoder.table()}
    if plan.terms.unit == "person":
        described["clients_per_person"] = plan.terms.clients_per_person
    return described
