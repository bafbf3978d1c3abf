"""As much of a row's or a model's text as a person will read."""

import json
from typing import Any

END_CHARACTERS = 1000


def shortened(value: Any) -> str:
    """A text, or any other value as JSON. A long one keeps both ends, since an answer often comes last."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    left_out = len(text) - 2 * END_CHARACTERS
    # The note has under 100 characters, so a text that has been shortened stays as it is.
    return text if left_out < 100 else f"{text[:END_CHARACTERS]} [… {left_out:,} characters …] {text[-END_CHARACTERS:]}"
