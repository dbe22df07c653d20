"""The Policy model and its validation."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from scopeguard.errors import PolicyError
from scopeguard.limits import MAX_BACKGROUND, MAX_CONSTITUTION_CHARS, MAX_EXAMPLES, MAX_MESSAGE_CHARS
from scopeguard.policy.document import parse_document
from scopeguard.policy.files import read_text
from scopeguard.policy.sources import expand_items, is_existing_file, load_constitution
from scopeguard.refs import NAME, NAME_RULE

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_MESSAGE_CHARS)]

# Validation context key for the directory that paths are relative to. A value of None disables file access.
BASE_DIRECTORY_KEY = "folder"
EXPECTED_LABELS = {"allow": True, "deny": False}
MAX_EXCLUSIONS = 200
MAX_REPORTED_ERRORS = 3


def same_prompt(text: str) -> str:
    """Return the deduplication key of `text`: case-folded, with whitespace collapsed."""
    return " ".join(text.casefold().split())


class Policy(BaseModel):
    """The definition of a scope. Referenced files are read during validation."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str
    description: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_MESSAGE_CHARS)] = ""
    allow: tuple[Text, ...] = ()
    deny: tuple[Text, ...] = ()
    exclude: Annotated[tuple[Text, ...], Field(max_length=MAX_EXCLUSIONS)] = ()
    constitution: Annotated[str, StringConstraints(max_length=MAX_CONSTITUTION_CHARS)] = ""
    background: Annotated[tuple[Text, ...], Field(max_length=MAX_BACKGROUND, repr=False)] = ()
    traffic: Annotated[tuple[Text, ...], Field(max_length=MAX_BACKGROUND, repr=False)] = ()
    refusal: Text = "Sorry, I can't help with that here."
    false_refusal_rate: Annotated[float, Field(gt=0, le=0.5)] = 0.03
    small_talk: bool = True
    always_allow: tuple[Literal["distress", "privacy_request", "human_request"], ...] = (
        "distress",
        "privacy_request",
        "human_request",
    )
    allow_images: bool = False

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise PolicyError(_format_errors(error)) from None

    # Lets pydantic validate without calling __init__, which would drop the validation context.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Read the YAML or JSON policy at `path`. Paths in the policy are relative to its directory."""
        path = Path(path)
        return cls._from_document(path, parse_document(path, read_text(path)))

    @classmethod
    def _from_document(cls, path: Path, document: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(document, context={BASE_DIRECTORY_KEY: path.parent})
        except ValidationError as error:
            raise PolicyError(f"{path}: {_format_errors(error)}") from None

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not NAME.fullmatch(name):
            raise ValueError(NAME_RULE)
        return name

    @field_validator("description")
    @classmethod
    def _validate_description(cls, description: str, info: ValidationInfo) -> str:
        if Path(description).suffix and is_existing_file(description, _get_base_directory(info)):
            raise ValueError(f"{description!r} is a file; put its path under `constitution`")
        return description

    @field_validator("allow", "deny", "exclude", "background", "traffic", mode="before")
    @classmethod
    def _expand_files(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or value == "":
            return ()
        if isinstance(value, str) and info.field_name == "exclude":
            value = [value]
        elif isinstance(value, str | Path):
            value = [{"file": value}]
        if not isinstance(value, list | tuple):
            return value
        scope_name = info.data.get("name") if info.field_name == "traffic" else None
        return expand_items(value, _get_base_directory(info), EXPECTED_LABELS.get(info.field_name or ""), scope_name)

    @field_validator("allow", "deny", "exclude", "background", "traffic")
    @classmethod
    def _remove_duplicates(cls, prompts: tuple[str, ...]) -> tuple[str, ...]:
        unique_prompts: dict[str, str] = {}
        for prompt in prompts:
            unique_prompts.setdefault(same_prompt(prompt), prompt)
        return tuple(unique_prompts.values())

    @field_validator("constitution", mode="before")
    @classmethod
    def _load_constitution(cls, value: Any, info: ValidationInfo) -> Any:
        return load_constitution(value, _get_base_directory(info))

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if not self.description and not self.constitution.strip():
            raise ValueError("description: say in a sentence or two what is in scope")
        if len(self.allow) + len(self.deny) > MAX_EXAMPLES:
            raise ValueError(f"allow, deny: at most {MAX_EXAMPLES:,} examples together")
        denied_keys = set(map(same_prompt, self.deny))
        for prompt in self.allow:
            if same_prompt(prompt) in denied_keys:
                raise ValueError(f"allow, deny: {prompt[:80]!r} is under both")
        return self


def validate_document(path: Path, document: dict[str, Any]) -> None:
    """Raise PolicyError unless `document` is a valid policy when it is saved at `path`."""
    Policy._from_document(path, document)


def _get_base_directory(info: ValidationInfo) -> Path | None:
    base_directory: Path | None = (info.context or {}).get(BASE_DIRECTORY_KEY, Path())
    return base_directory


def _format_errors(error: ValidationError) -> str:
    return "; ".join(map(_format_error_detail, error.errors()[:MAX_REPORTED_ERRORS])) + "."


def _format_error_detail(detail: Any) -> str:
    problem: str = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "extra_forbidden":
        problem = f"unknown key; the keys are {', '.join(Policy.model_fields)}"
    location = " item ".join(str(key + 1) if isinstance(key, int) else key for key in detail["loc"])
    if not location:
        return problem
    return f"{location}: {problem}"
