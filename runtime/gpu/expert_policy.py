"""Which of a layer's experts deserve its slots in VRAM."""

import numpy as np

DECAY = 0.95  # of an expert's heat at each token
MARGIN = 2.0  # the lead in heat that pays for an upload


class ExpertPolicy:
    """Keeps the experts with the most heat: uses, each counting for less as it ages.

    An upload reads as much RAM as computing the expert there once, so one use does not earn a slot.
    """

    def __init__(self, experts: int, slots: int):
        self.slot_of = np.full(experts, -1, np.int32)  # -1 while an expert is absent or on its way
        self.slot_of[:slots] = np.arange(slots)
        self._holders = np.arange(slots)
        self._heat = np.zeros(experts)

    def observe(self, ids: np.ndarray) -> np.ndarray:
        """Count a step's choices [token][used]. Returns how often each expert was chosen."""
        uses = np.bincount(ids.ravel(), minlength=len(self._heat))
        self._heat *= DECAY ** len(ids)
        self._heat += uses
        return uses

    def evict(self, uses: np.ndarray) -> tuple[int, int] | None:
        """Empty a slot that this step does not read, if an absent expert deserves it: (expert, slot)."""
        expert = int(np.where(self.slot_of < 0, self._heat, -np.inf).argmax())
        idle_heat = np.where(uses, np.inf, self._heat)[self._holders]
        slot = int(idle_heat.argmin())
        if self.slot_of[expert] >= 0 or self._heat[expert] <= idle_heat[slot] + MARGIN:
            return None
        self.slot_of[self._holders[slot]] = -1
        return expert, slot

    def admit(self, expert: int, slot: int) -> None:
        """The expert's weights have arrived. No other eviction may lie between its `evict` and this."""
        self.slot_of[expert], self._holders[slot] = slot, expert
