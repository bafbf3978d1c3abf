"""What every section of a config has in common."""

import re
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

# Names become file names, metric labels and dotted keys.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")]
Text = Annotated[str, Field(min_length=1)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]  # the name of one in the environment
Seed = Annotated[int, Field(ge=0, lt=2**62)]
Share = Annotated[float, Field(ge=0, le=1)]
Precision = Literal["auto", "float32", "bfloat16"]
Quantization = Literal["nf4", "int8"]
# Either the number of GPUs for each replica, or the GPU indexes for all of a service's replicas.
Gpus = NonNegativeInt | tuple[NonNegativeInt, ...]
# From the fastest to the one that needs the least GPU memory.
Placement = Literal["apart", "teacher_turns", "turns"]
MemoryShare = Annotated[float, Field(gt=0, le=1)]


def _is_flag(annotation: object) -> bool:
    return annotation in (bool, bool | None)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _flags_are_not_numbers(cls, values: Any) -> Any:
        """YAML reads `yes` and `off` as booleans, which pydantic would take for 1 and 0."""
        for key, value in values.items() if isinstance(values, dict) else ():
            if isinstance(value, bool) and key in cls.model_fields and not _is_flag(cls.model_fields[key].annotation):
                raise ValueError(f"`{key}` takes a value, not true or false")
        return values

    def model_post_init(self, _context: Any) -> None:
        """A section's class implies its `type`, so a dump of the keys that were set must have it."""
        if (field := type(self).model_fields.get("type")) and len(get_args(field.annotation)) == 1:
            self.model_fields_set.add("type")


def has_no_key(url: str) -> str:
    """For a base URL, to which a client adds its own paths."""
    if "@" in (parts := urlsplit(url)).netloc or parts.query or parts.fragment:
        raise ValueError("should have no credentials and no query; put a key in the variable that api_key_env names")
    return url


def _no_keys_in_s3_url(location: str) -> str:
    if re.match(r"s3a?://([^/]*[@:]|.*\?)", location):
        raise ValueError("an S3 URL is s3://BUCKET/KEY; set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL")
    return location


Location = Annotated[Text, AfterValidator(_no_keys_in_s3_url)]
