"""Passwords stay outside the configuration, and are read each time that they are needed."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from powerd.errors import PowerdError
from powerd.settings.section import ConfigPath, Section
from powerd.text import NOT_TEXT, as_text

INLINE_PASSWORD = (
    "a password does not belong in the configuration; "
    "name where it is kept with password_file, password_env or password_credential"
)
ENVIRONMENT_FILE = Path("/etc/powerd/environment")
_IN_URL = re.compile(r"(?i)(//[^/:@\s[]*:)(?!\d+/)\S+(?=@)|([?&;](?:u=[^&\s]*&p|\w*password)=)[^&\s]+")
_MOST_BYTES = 4096


def without_passwords(text: str) -> str:
    """Masks the passwords of any URLs in the text."""
    return _IN_URL.sub(r"\1\2***", text)


def masked(text: str, password: str | None) -> str:
    """For what another program said, which may repeat the password that it was given."""
    return text.replace(password, "***") if password else text


def refuse_password_in(url: str, fix: str = INLINE_PASSWORD) -> str:
    if _IN_URL.search(url):
        raise ValueError(fix)
    return url


def _checked_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("must be the name of an environment variable, without $, and not the secret itself")
    return name


def _checked_credential(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]*", name):
        raise ValueError("must be the name of a systemd credential, and not a path or the secret itself")
    return name


VariableName = Annotated[str, AfterValidator(_checked_variable)]
CredentialName = Annotated[str, AfterValidator(_checked_credential)]


class PasswordSource(Section):
    """Where a password is kept. A section that needs one derives from this."""

    password_file: ConfigPath | None = None
    """A file that holds the password on one line. A relative path starts from the configuration's folder."""

    password_env: VariableName | None = None
    """An environment variable that holds the password."""

    password_credential: CredentialName | None = None
    """A systemd credential that holds the password, as named in `LoadCredential=`."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for source in (self.password_file, self.password_env, self.password_credential)) > 1:
            raise ValueError("give only one of password_file, password_env and password_credential")
        return self

    def read_password(self, failure: type[PowerdError] = PowerdError) -> str | None:
        """None if no source is set. Raises `failure` if the source cannot be read."""
        if self.password_env is not None:
            if not (password := read_variable(self.password_env)):
                # What is not in capitals may be the password itself, typed in the wrong place.
                name = self.password_env if self.password_env.isupper() else "that password_env names"
                raise failure(f"the environment variable {name} is not set, so there is no password")
            return password
        if self.password_credential is not None:
            return _read(credential_path(self.password_credential), "systemd credential", failure)
        return None if self.password_file is None else _read(self.password_file, "password file", failure)


def read_variable(name: str) -> str | None:
    """If it is not set, from the file that the units load, so root's commands work outside them too."""
    if found := os.environ.get(name):
        return found
    with suppress(OSError, ValueError):
        text = ENVIRONMENT_FILE.read_text("utf-8")
        for quote, value in reversed(re.findall(rf"""(?m)^\s*{name}[ \t]*=[ \t]*(["']?)(.*?)\1[ \t]*$""", text)):
            escape = {"": r"\\(.)", '"': r'\\(["\\`$])'}.get(quote)
            return re.sub(escape, r"\1", value) if escape else str(value)
    return None


def credential_path(name: str) -> Path:
    """The second place is where systemd looks, so root's commands work outside the unit too."""
    return Path(os.environ.get("CREDENTIALS_DIRECTORY", "/etc/credstore"), name)


def read_secret_file(path: Path, what: str, failure: type[PowerdError], most: int) -> str:
    """Gives one character more than `most` if it is too long."""
    try:
        with as_text(path.open("rb")) as file:
            return file.read(most + 1)
    except OSError as error:
        fix = "; a running daemon gets a new one only by a restart" if what == "systemd credential" else ""
        raise failure(f"cannot read the {what} {path}: {error.strerror}{fix}") from None
    except ValueError:
        raise failure(f"the {what} {path} {NOT_TEXT}") from None


def _read(path: Path, what: str, failure: type[PowerdError]) -> str:
    text = read_secret_file(path, what, failure, _MOST_BYTES)
    password = text.strip("\n")
    if not password or len(text) > _MOST_BYTES or "\n" in password or "\0" in password:
        raise failure(f"the {what} {path} must hold the password, on one line, and nothing else")
    return password
