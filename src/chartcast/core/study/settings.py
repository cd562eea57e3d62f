"""The base class and field types of the study file, and the conversion of validation errors to `StudyError`."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from chartcast.core.errors import StudyError, suggest_closest
from chartcast.core.time import TimeUnit, parse_duration


class InvalidKeyError(ValueError):
    """Raised by a model validator to name the key at fault, which pydantic locates only as far as the model.

    Args:
        key: Dotted key, relative to the model that is being validated.
        message: What is wrong and how to correct it.
    """

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Settings(BaseModel):
    """Base class of immutable settings. An unknown key is rejected, with a suggestion of the closest known key."""

    # Any length constraint makes pydantic decode each string, and so reject one that is not valid Unicode.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, str_min_length=0)

    @model_validator(mode="before")
    @classmethod
    def _check_known_keys(cls, raw_config: Any) -> Any:
        for key in raw_config if isinstance(raw_config, dict) else ():
            if key not in cls.model_fields:
                suggestion = suggest_closest(str(key), cls.model_fields)
                raise InvalidKeyError(str(key), f"'{key}' is not a known key. {suggestion}")
        return raw_config


def parse_settings[S: BaseModel](settings_class: type[S], raw_config: Any, source: str, section: str = "model") -> S:
    """Validate a study or one section of it.

    Args:
        settings_class: The pydantic model to build.
        raw_config: The keys and values, as the user wrote them.
        source: Prefix of the error message, such as the name of the study file.
        section: Study key under which `raw_config` stands, or "" for a whole study. The default is the one section
            that `Study` leaves unvalidated.

    Returns:
        An instance of `settings_class`.

    Raises:
        StudyError: The message lists every invalid value, and `diagnostic.key` names the first.
    """
    try:
        return settings_class.model_validate(raw_config)
    except ValidationError as error:
        failures = error.errors()
        messages = dict.fromkeys(_format_failure(failure, raw_config) for failure in failures)
        key_path = [section, *_find_key_path(failures[0], raw_config)]
        if isinstance(cause := failures[0].get("ctx", {}).get("error"), InvalidKeyError):
            key_path.append(cause.key)
        key = ".".join(filter(None, key_path)) or None
        raise StudyError(f"{source}: " + "\n".join(messages), key=key) from None
    except UnicodeEncodeError as error:  # raised by pydantic when a message would quote a lone surrogate
        character = error.object[error.start]
        raise StudyError(f"{source}: {character!a} is not a valid Unicode character.", key=section or None) from None


def _find_key_path(failure: ErrorDetails, raw_config: Any) -> list[str]:
    """Return the keys in pydantic's location that the user wrote, without list indices and labels of union members."""
    key_path, node = [], raw_config
    for part in failure["loc"]:
        if isinstance(node, dict) and part in node:
            key_path.append(str(part))
            node = node[part]
        elif isinstance(node, list | tuple) and isinstance(part, int) and part < len(node):
            node = node[part]
    return [*key_path, str(failure["loc"][-1])] if failure["type"] == "missing" else key_path


def _format_failure(failure: ErrorDetails, raw_config: Any) -> str:
    key = ".".join(_find_key_path(failure, raw_config))
    message = "this key is required" if failure["type"] == "missing" else failure["msg"].removeprefix("Value error, ")
    message += "" if message.endswith((".", "?")) else "."
    return f"{key}: {message}" if key else message


def to_list(value: Any) -> Any:
    """Return `value` unchanged if it is a list or a tuple, and otherwise a list that holds it."""
    return value if isinstance(value, list | tuple) else [value]


def _to_text(value: Any) -> Any:
    """Convert a scalar to text, so that `missing = [-1]` and `cut = 2020-01-01` need no quotes."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | date) else value


def _validate_duration(text: str) -> str:
    parse_duration(text)
    return text


def _validate_positive_duration(text: str) -> str:
    if parse_duration(text) <= 0:
        raise ValueError(f"the duration must be positive, got '{text}'")
    return text


Text = Annotated[str, BeforeValidator(_to_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(to_list)]
Duration = Annotated[Text, AfterValidator(_validate_duration)]
PositiveDuration = Annotated[Duration, AfterValidator(_validate_positive_duration)]

type RoleKind = Literal["start", "end", "flag", "number", "text"]


@dataclass(frozen=True)
class RoleColumn:
    """A column that the study reads for a purpose other than model input, such as an outcome or a split.

    Attributes:
        table: Name of the table in the study.
        column: Name of the column.
        kind: How values are parsed. "start" and "end" are both times. They differ for a date-only value in data
            with timestamps, which "end" reads as the end of that day.
        time_unit: Unit of a time column that holds offsets.
        yes: Values of a "flag" column that mean true.
        no: Values of a "flag" column that mean false.
        is_empty_no: Whether an empty cell of a "flag" column means false.
    """

    table: str
    column: str
    kind: RoleKind
    time_unit: TimeUnit | None = None
    yes: tuple[str, ...] = ()
    no: tuple[str, ...] = ()
    is_empty_no: bool = False

    @property
    def key(self) -> str:
        """The name of the parsed column in `Records.tables`."""
        no_values = (*self.no, "(empty)") if self.is_empty_no else self.no
        return ":".join([self.kind, self.column, self.time_unit or "", ",".join(self.yes), ",".join(no_values)])


class ColumnRef(Settings):
    """A reference to `column` of `table`. `time_unit` is for a time column that holds offsets."""

    table: str
    column: str
    time_unit: TimeUnit | None = None

    def with_role(self, kind: RoleKind) -> RoleColumn:
        """Return this column as a `RoleColumn` that is parsed as `kind`."""
        return RoleColumn(self.table, self.column, kind, self.time_unit)
