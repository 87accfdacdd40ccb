from collections.abc import Mapping
from numbers import Integral, Real

Property = int | float | str


class Stateful:
    """A checkpoint keeps the attributes that are numbers or strings, apart from the settings."""

    _SETTINGS: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Property]:
        kinds: dict[type, type] = {Real: float, Integral: int, str: str}  # for NumPy's numbers too
        return {
            name: plain(value)
            for name, value in vars(self).items()
            for kind, plain in kinds.items()
            if name not in self._SETTINGS and isinstance(value, kind)
        }

    def load_state_dict(self, state: Mapping[str, Property]) -> None:
        for name, value in state.items():
            is_flag = isinstance(getattr(self, name, None), bool)
            setattr(self, name, bool(value) if is_flag else value)
