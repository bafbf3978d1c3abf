"""Servers that the user already has: MCP servers as tools, and OpenEnv servers as tasks."""

from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag, model_validator

from mopd.base.locations import shown
from mopd.config.base import Section, Text, Variable, has_no_key


def _is_http(url: str) -> str:
    if not url.startswith(("http://", "https://")) or not urlsplit(shown(url)).hostname:
        raise ValueError("should be a URL that begins with http:// or https://")
    return url


def _url_or_command(server: Any) -> Any:
    if isinstance(server, str) and "://" in server:
        return _is_http(server)
    words = server if isinstance(server, list | tuple) else ()
    if not (words and words[0] and all(type(word) in (str, int) for word in words)):
        raise ValueError("should be a URL such as http://HOST/mcp, or a command as a list such as [python, server.py]")
    return tuple(map(str, words))


class _Server(Section):
    api_key_env: Variable | None = None
    """The environment variable that holds a bearer token."""


class McpConfig(_Server):
    mcp: Annotated[str | tuple[str, ...], BeforeValidator(_url_or_command)]
    """An [MCP server's](environments.md#mcp-servers) URL, or its command as a list."""

    @model_validator(mode="after")
    def _sends_keys_over_http(self) -> Self:
        if self.api_key_env and not isinstance(self.mcp, str):
            raise ValueError("a command gets all the environment variables; remove `api_key_env`")
        return self

    def __str__(self) -> str:
        """A command's other arguments may hold a secret."""
        if isinstance(self.mcp, str):
            return shown(self.mcp)
        return " ".join([self.mcp[0], *(word for word in self.mcp[1:] if word.endswith(".py"))])


class OpenEnvConfig(_Server):
    openenv: Annotated[str, AfterValidator(_is_http), AfterValidator(has_no_key)]
    """An [OpenEnv server's](environments.md#openenv-servers) URL."""
    action: Text | None = None
    """The action's field that gets the reply."""
    observation: Text | None = None
    """The observation's only field that the model reads."""
    invalid_reward: float = 0.0
    """An invalid action's reward."""

    def __str__(self) -> str:
        return self.openenv


Server = McpConfig | OpenEnvConfig
CODE, SERVER = KINDS = "code", "a server"


def _kind(value: object) -> str:
    return SERVER if isinstance(value, dict | Section) else CODE


Tool = Annotated[Annotated[str, Tag(CODE)] | Annotated[McpConfig, Tag(SERVER)], Discriminator(_kind)]
Task = Annotated[Annotated[str, Tag(CODE)] | Annotated[OpenEnvConfig, Tag(SERVER)], Discriminator(_kind)]


def task_name(domain: str, task: Task | None) -> str:
    """What a call between services says for a domain's task."""
    return f"openenv/{domain}" if isinstance(task, OpenEnvConfig) else task or ""
