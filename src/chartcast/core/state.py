"""The serialized form of fitted objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class State:
    """The parameters of a fitted object, limited to types that can be loaded without executing code.

    Attributes:
        values: JSON-serializable values by key. The values of a child are a nested dictionary.
        arrays: Numeric arrays by key. The keys of a child have the prefix `name/`.
        texts: Long strings by key, such as a LightGBM model, with the same prefixes as `arrays`.
    """

    values: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)

    def add_child(self, name: str, child: State) -> None:
        """Nest the entries of `child` in this state under `name`, in place."""
        self.values[name] = child.values
        self.arrays.update({f"{name}/{key}": array for key, array in child.arrays.items()})
        self.texts.update({f"{name}/{key}": text for key, text in child.texts.items()})

    def get_child(self, name: str) -> State:
        """Return the state that `add_child` nested under `name`, or raise KeyError if there is none."""
        prefix = f"{name}/"

        def select_entries[T](entries: dict[str, T]) -> dict[str, T]:
            return {key.removeprefix(prefix): entry for key, entry in entries.items() if key.startswith(prefix)}

        return State(self.values[name], select_entries(self.arrays), select_entries(self.texts))


@dataclass(frozen=True)
class KeyMap:
    """Maps the keys that a model file stores to attribute names, so that renaming an attribute changes no file.

    Attributes:
        attributes: Attribute name by stored key, such as `{"shift": "intercept"}`. The keys are part of the file
            format and must not change.
    """

    attributes: Mapping[str, str]

    def to_stored(self, source: object) -> dict[str, Any]:
        """Convert an object to its stored form.

        Args:
            source: An object that has every mapped attribute. Its other attributes are ignored.

        Returns:
            The attribute values by stored key, in the order of `attributes`.
        """
        return {key: getattr(source, attribute) for key, attribute in self.attributes.items()}

    def from_stored(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Convert stored values to keyword arguments of the object's constructor.

        Args:
            stored: Values by stored key. Keys may be absent, as in a file written before they were added.

        Returns:
            The same values by attribute name.

        Raises:
            KeyError: If `stored` has a key that is not mapped.
        """
        return {self.attributes[key]: value for key, value in stored.items()}
