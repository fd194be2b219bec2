"""Whether a model fits, how far it can go, and what to change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from placement.capacity import speeds
from placement.changes import Suggestion
from placement.plan import Plan


@dataclass(frozen=True)
class Advice:
    plan: Plan  # as asked for
    max_context: int  # that memory holds, whatever the model was trained for; 0 if none
    max_users: dict[int, int]  # by context: the plan's, and the longest that is of use
    fixes: Sequence[Suggestion]  # if it does not fit
    speedups: Sequence[Suggestion]  # if it does
    upgrades: Sequence[Suggestion]

    @property
    def fits(self) -> bool:
        return self.plan.fits

    @property
    def shortfall_bytes(self) -> int:
        return sum(device.shortfall_bytes for device in self.plan.devices)

    def to_json(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "model": plan.spec.name,
            "hardware": plan.hardware and plan.hardware.name,
            "fits": self.fits,
            "context": plan.context,
            "shortfall_bytes": self.shortfall_bytes,
            "devices": [device.to_json() for device in plan.devices],
            "predicted": speeds(plan).to_json() if self.fits else None,
            "max_context": self.max_context,
            "trained_context": plan.spec.trained_context,
            "max_users": [{"context": context, "users": users} for context, users in self.max_users.items()],
            "fixes": [fix.to_json() for fix in self.fixes],
            "speedups": [speedup.to_json() for speedup in self.speedups],
            "upgrades": [upgrade.to_json() for upgrade in self.upgrades],
        }
