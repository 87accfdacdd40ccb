from collections.abc import Mapping

Property = int | float | str


class Stateful:
    """A checkpoint keeps the attributes that are numbers or strings, apart from the settings."""

    _SETTINGS: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Property]:
        state = {name: value for name, value in vars(self).items() if name not in self._SETTINGS}
        return {name: value for name, value in state.items() if isinstance(value, Property)}

    def load_state_dict(self, state: Mapping[str, Property]) -> None:
        for name, value in state.items():
            is_flag = isinstance(getattr(self, name, None), bool)
            setattr(self, name, bool(value) if is_flag else value)
