"""Raises the layers that buy the most divergence for their bytes, until a decoder is within its budget."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.ir.dtypes import FLOAT32
from engine.ir.graph import FULLY_CONNECTED
from engine.ir.operators.cached_attention import CACHED_ATTENTION
from engine.pipeline.decoders.divergence import Measured
from engine.pipeline.decoders.lowering import CACHE, Rungs

_BANDS, _PROBE_TOKENS = 10, 384

Choice = Mapping[str, str]
"""A rung for each name."""


@dataclass(frozen=True)
class Search:
    rungs: Rungs
    measure: Callable[[Choice, float], Measured]
    """On at most that many tokens."""
    fits: Callable[[Measured], bool]

    def run(self, start: Choice) -> tuple[dict[str, str], dict[str, float]]:
        """The rungs, and what each raised layer was estimated to cost. Only a whole rung moves on to the next."""
        chosen, costs = dict(start), dict[str, float]()
        for rung in self.rungs.ladder[:-1]:
            if self._passes(chosen):
                break
            wider = {
                name: self.rungs.next_wider(name, rung) or FLOAT32 for name in chosen if chosen[name] == rung
            }
            if not self._passes(chosen | wider):
                chosen |= wider
                continue
            costs |= self._costs(chosen | wider, list(wider), rung)
            order = sorted(wider, key=lambda name: -costs[name] / self._size(name))

            def raised(count: int, order: list[str] = order, wider: Choice = wider) -> dict[str, str]:
                return {name: wider[name] for name in order[:count]}

            count = bisect.bisect_left(
                range(len(order)), True, 1, key=lambda at: self._passes(chosen | raised(at))
            )
            return chosen | raised(count), costs
        return chosen, costs

    def _passes(self, choice: Choice) -> bool:
        return self.fits(self.measure(choice, np.inf))

    def _size(self, name: str) -> int:
        return 1 if name == CACHE else self.rungs.weights[name].size

    def _costs(self, base: Choice, names: Sequence[str], rung: str) -> dict[str, float]:
        """A run for each layer would take too long. So a cost is that of the layer's role in a block, shared out
        over the bands of depth by theirs."""
        floor = self.measure(base, _PROBE_TOKENS).kl

        def cost(group: Sequence[str]) -> float:
            kl = self.measure({**base, **dict.fromkeys(group, rung)}, _PROBE_TOKENS).kl
            return float(np.clip(np.nan_to_num(kl - floor), 1e-9, 1e3))

        roles, bands = self._groups(names)
        shares = {name: each / len(band) for band in bands for each in [cost(band)] for name in band}
        costs: dict[str, float] = {}
        for role in roles:
            total, weight = cost(role), sum(shares.get(name, 1) for name in role)
            costs |= {name: total * shares.get(name, 1) / weight for name in role}
        return costs

    def _groups(self, names: Sequence[str]) -> tuple[list[list[str]], list[list[str]]]:
        """By role, and by depth. The head, the tables and the cache each have a role to themselves."""
        layers = self.rungs.graph.layers
        blocks = sum(layer.kind == CACHED_ATTENTION for layer in layers)
        body = [layer.name for layer in layers if layer.kind == FULLY_CONNECTED][:-1]
        period = max(len(body) // blocks, 1)
        roles, bands = defaultdict[object, list[str]](list), defaultdict[int, list[str]](list)
        for name in names:
            roles[body.index(name) % period if name in body else name].append(name)
            if name in body:
                bands[body.index(name) // period * _BANDS // blocks].append(name)
        return list(roles.values()), list(bands.values())
