"""The coordinator's settings: options, then AMENDS_* variables, then amends.toml."""

import json
import tomllib
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    PositiveInt,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic.v1.utils import deep_update
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from amends._shared.limits import MAX_NAME_CHARS
from amends._shared.security import Tls as ServerTls
from amends._shared.security import bearer, is_exposed, is_loopback
from amends._shared.text import UNPRINTABLE, one_line, suggest
from amends_coordinator.cli.values import parse_duration


class SettingsError(Exception):
    """Its message never quotes a secret."""


def _duration(value: object) -> timedelta:
    parsed = value if isinstance(value, timedelta) else parse_duration(str(value))
    if not timedelta(milliseconds=1) <= parsed <= timedelta(days=3650):
        raise ValueError("It must be from 1 ms to ten years.")
    return parsed


def _address(value: str) -> str:
    value = value.strip()
    host, _, port = value.rpartition(":")
    if value.startswith(("http://", "https://", "grpc://")):
        raise ValueError("Write HOST:PORT, with no http:// or grpc:// before it.")
    has_port = host and port.isascii() and port.isdigit() and int(port) < 65536
    if not (has_port or value.startswith("unix:")) or not value.isprintable() or " " in value:
        raise ValueError(f"{one_line(value, 60)!r} is not HOST:PORT, such as 127.0.0.1:50061.")
    return value


def _http_address(value: object) -> str:
    # In TOML, false is the natural way to say "off".
    word = str(value).strip().lower()
    if word in ("auto", "off", "false"):
        return "auto" if word == "auto" else "off"
    if word.startswith("unix:") or ":" not in word:
        raise ValueError('Write HOST:PORT, "auto" or "off".')
    return _address(str(value))


def _web_url(value: object) -> object:
    """An empty variable unsets it. The error does not quote it, since it may hold a secret."""
    if not isinstance(value, str):
        return value
    if not (url := value.strip()):
        return None
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not (is_whole and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError("It must be an http:// or https:// URL, in ASCII and with no spaces.")
    return url


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _participant_name(name: str) -> str:
    if not 0 < len(name) <= MAX_NAME_CHARS or "." in name or UNPRINTABLE.search(name):
        raise ValueError(f"A name has 1 to {MAX_NAME_CHARS} characters, and no dot.")
    return name


def _split(value: object) -> object:
    return [item.strip() for item in value.split(",") if item] if isinstance(value, str) else value


def participant_tables(value: Any) -> Any:
    """Expand the short forms: "name=address,...", JSON, and an address in place of a table."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    elif isinstance(value, str):
        pairs = [item.partition("=") for item in value.split(",") if item.strip()]
        value = {name.strip(): address for name, _, address in pairs}
    if not isinstance(value, dict):
        return value
    return {name: {"address": v} if isinstance(v, str) else v for name, v in value.items()}


Span = Annotated[timedelta, BeforeValidator(_duration)]
Address = Annotated[str, AfterValidator(_address)]
HttpAddress = Annotated[str, BeforeValidator(_http_address)]


def _tokens(inline: SecretStr | None, file: Path | None) -> list[str]:
    """A file holds one token a line, so that an old and a new one can overlap."""
    lines = file.read_text("utf-8-sig", errors="replace").splitlines() if file else []
    if inline:
        lines.append(inline.get_secret_value())
    tokens = [line.strip() for line in lines if line.strip()]
    if (file or inline is not None) and not tokens:
        raise ValueError(f"The token{f' file {file}' if file else ''} is empty.")
    for token in tokens:
        bearer(token)
    return tokens


class ParticipantSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    address: Address
    token: SecretStr | None = None
    token_file: FilePath | None = None
    # Implied by `ca` or `certificate`. Alone, it trusts the system's authorities.
    tls: bool = False
    ca: FilePath | None = None
    certificate: FilePath | None = None
    key: FilePath | None = None
    max_in_flight: PositiveInt = 256

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.ca or self.certificate)

    def read_token(self) -> str | None:
        return next(iter(_tokens(self.token, self.token_file)), None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.read_token()
        if bool(self.certificate) != bool(self.key):
            raise ValueError("Give both `certificate` and `key`, or neither.")
        return self


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="AMENDS_", env_nested_delimiter="__", extra="forbid", frozen=True
    )

    listen: Address = "127.0.0.1:7400"
    database: SecretStr = SecretStr("sqlite:///amends.db")
    participants: Annotated[
        dict[Annotated[str, AfterValidator(_participant_name)], ParticipantSettings],
        NoDecode,
        BeforeValidator(participant_tables),
    ] = Field(default_factory=dict)

    deadline: Span = timedelta(hours=1)
    open_deadline: Span = timedelta(minutes=5)
    step_timeout: Span = timedelta(seconds=30)
    retry_max_attempts: PositiveInt = 25
    retry_initial_backoff: Span = timedelta(milliseconds=100)
    retry_max_backoff: Span = timedelta(seconds=5)
    stuck_after: Span = timedelta(minutes=15)
    stuck_probe: Span = timedelta(minutes=1)
    clock_skew: Span = timedelta(seconds=10)
    lease: Span = timedelta(seconds=3)
    retention: Span = timedelta(days=7)
    max_active: PositiveInt = 10_000
    max_active_mib: PositiveInt = 256

    tls_certificate: FilePath | None = None
    tls_key: FilePath | None = None
    tls_client_ca: FilePath | None = None
    operator_names: Annotated[list[str], NoDecode, BeforeValidator(_split)] = []
    caller_token: SecretStr | None = None
    caller_token_file: FilePath | None = None
    operator_token: SecretStr | None = None
    operator_token_file: FilePath | None = None
    insecure: bool = False

    # "auto" is loopback: the usual port where `listen` has its usual one, and else a free one.
    dashboard_listen: HttpAddress = "auto"
    metrics_listen: HttpAddress = "auto"
    # The names by which those two are reached, where there are no credentials.
    http_hosts: Annotated[list[str], NoDecode, BeforeValidator(_split)] = []
    trace_url: Annotated[str | None, BeforeValidator(_web_url)] = None
    alert_webhook: Annotated[SecretStr | None, BeforeValidator(_web_url)] = None
    alert_interval: Span = timedelta(seconds=30)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = (
        "info"
    )
    log_format: Annotated[Literal["text", "json"], BeforeValidator(_lower)] = "text"

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        # `load_settings` merges the sources, once their short forms are expanded.
        return (sources["init_settings"],)

    @property
    def tls(self) -> ServerTls | None:
        if self.tls_certificate and self.tls_key:
            return ServerTls(self.tls_certificate, self.tls_key, self.tls_client_ca)
        return None

    def read_caller_tokens(self) -> list[str]:
        return _tokens(self.caller_token, self.caller_token_file)

    def read_operator_tokens(self) -> list[str]:
        return _tokens(self.operator_token, self.operator_token_file)

    def check_exposure(self, address: str) -> None:
        has_token = bool(self.read_caller_tokens() or self.read_operator_tokens())
        if is_exposed(address, tls=self.tls, has_token=has_token) and not self.insecure:
            raise ValueError(
                f"{address} can be reached from other machines. Set tls_certificate and tls_key, "
                "with caller_token_file or tls_client_ca; or pass --insecure where a service "
                "mesh encrypts and authenticates the traffic."
            )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.tls_certificate or self.tls_key or self.tls_client_ca) and not self.tls:
            raise ValueError("TLS needs both tls_certificate and tls_key.")
        if self.operator_names and not self.tls_client_ca:
            raise ValueError("operator_names names client certificates, so it needs tls_client_ca.")
        if set(self.read_caller_tokens()) & set(self.read_operator_tokens()):
            raise ValueError("Callers and operators share a token. Give each their own.")
        for address in (self.listen, self.dashboard_listen, self.metrics_listen):
            if address not in ("auto", "off"):
                self.check_exposure(address)
        for name, participant in self.participants.items():
            is_private = participant.uses_tls or is_loopback(participant.address) or self.insecure
            if participant.read_token() and not is_private:
                raise ValueError(
                    f"The token of participant {name!r} would cross the network in the clear. "
                    "Set its `tls` or `ca`, or pass --insecure where a service mesh encrypts."
                )
        return self


def load_settings(file: Path | None, options: dict[str, Any]) -> Settings:
    """Paths in the file are relative to the working directory, as those in options are."""
    try:
        layers = [_read_file(file) if file else {}, EnvSettingsSource(Settings)(), dict(options)]
        for layer in layers:
            if "participants" in layer:
                layer["participants"] = participant_tables(layer["participants"])
        return Settings(**deep_update(*layers))
    except ValidationError as error:
        raise SettingsError("\n".join(map(_explain, error.errors()))) from None
    except json.JSONDecodeError as error:
        raise SettingsError(f"AMENDS_PARTICIPANTS is not JSON: {error.msg}.") from None
    except OSError as error:
        raise SettingsError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _read_file(file: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(file.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise SettingsError(f"{file} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f"{file} is not valid TOML: {error}. Text needs straight quotes, and pasted text can "
            "bring no-break spaces or ``` lines with it."
        ) from None
    for key in values.keys() - Settings.model_fields.keys():
        hint = suggest(key.lower(), Settings.model_fields)
        raise SettingsError(f"{file} has the unknown key {one_line(key, 60)!r}. {hint}")
    participants = values.get("participants")
    for name, value in participants.items() if isinstance(participants, dict) else ():
        if name in Settings.model_fields and not isinstance(value, dict):
            raise SettingsError(
                f"{file} has {name!r} among its participants. If you meant the coordinator's own "
                f"setting, move it above the [tables]. If it is a participant, write it as "
                f"[participants.{name}], with an address."
            )
    return values


def _explain(error: ErrorDetails) -> str:
    path = [one_line(str(part), 60) for part in error["loc"] if part != "[key]"]
    message = error["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if error["type"] == "extra_forbidden":
        known = ParticipantSettings.model_fields if len(path) > 1 else Settings.model_fields
        message = f"There is no such key. {suggest(path[-1].lower(), known)}"
    if path[:1] == ["participants"] and set(path[1:3]) & Settings.model_fields.keys():
        message += " If you meant the coordinator's own setting, move it above the [tables]."
    return f"{'.'.join(path)}: {message}" if path else message
