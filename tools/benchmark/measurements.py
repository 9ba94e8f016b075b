"""A measured value, with the peer's value and the goal."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Measurement:
    """`minimum` and `maximum` bound `value / peer_value`, or `value` if there is no peer."""

    label: str
    unit: str
    value: float
    peer: str | None = None
    peer_value: float | None = None
    minimum: float | None = None
    maximum: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.peer_value is None else self.value / self.peer_value

    @property
    def met(self) -> bool | None:
        compared_value = self.value if self.ratio is None else self.ratio
        if self.minimum is not None:
            return compared_value >= self.minimum
        return None if self.maximum is None else compared_value <= self.maximum

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.ratio, "met": self.met}

    def __str__(self) -> str:
        bounds = {">=": self.minimum, "<=": self.maximum}
        suffix = "" if self.peer_value is None else "x"
        goal = "".join(f"{sign} {n:g}{suffix}" for sign, n in bounds.items() if n is not None)
        status = {None: "", True: "met", False: "MISSED"}[self.met]
        value_text, peer_text, ratio = map(
            _format_number, (self.value, self.peer_value, self.ratio)
        )
        peer = self.peer or "-"
        return _format_row(
            self.label, value_text, self.unit, peer, peer_text, ratio, goal or "-", status
        ).rstrip()


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


_format_row = "{:<48}{:>11} {:<9}{:<20}{:>11}{:>8}  {:<10}{}".format
HEADER = _format_row("", "value", "", "peer", "peer value", "ratio", "goal", "").rstrip()
