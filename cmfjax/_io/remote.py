"""Another server of the OpenAI API: where it is, its key, and its faults in words."""

import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from cmfjax.errors import InputError


@dataclass(frozen=True)
class Remote:
    role: str
    """`teacher`, `fallback` or `endpoint`, which names its flags and its key's variable."""
    url: str
    model: str

    @classmethod
    def of(cls, role: str, url: str | None, model: str | None) -> "Remote | None":
        if url is None and model is None:
            return None
        if not (url and (model or role == "endpoint")):
            raise InputError(f"give both --{role} URL and --{role}-model NAME")
        try:
            parts = urlsplit(url)
            is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_web = False
        if not is_web:
            raise InputError(f"--{role} must be a URL such as http://127.0.0.1:8080/v1")
        found = cls(role, url, model or "")
        if "@" in parts.netloc or parts.query:
            raise InputError(f"--{role} may hold no key or query; set {found.variable} instead")
        return found

    @property
    def variable(self) -> str:
        return f"CMFJAX_{self.role.upper()}_KEY"

    @property
    def _is_openai(self) -> bool:
        return self.url.startswith("https://api.openai.com/")

    def _key(self) -> str | None:
        """OpenAI's own key goes to nobody else."""
        usual = os.environ.get("OPENAI_API_KEY") if self._is_openai else None
        return (os.environ.get(self.variable) or usual or "").strip() or None

    def settings(self) -> dict[str, Any]:
        """For OpenAI's client."""
        from openai import Omit

        accounts = () if self._is_openai else ("OpenAI-Organization", "OpenAI-Project")
        unsent = dict.fromkeys(accounts, Omit())
        return {"base_url": self.url, "api_key": self._key() or "none", "default_headers": unsent}

    def describe(self, error: Exception) -> str:
        import openai

        if isinstance(error, openai.APITimeoutError | TimeoutError):
            cause = "did not answer in time"
        elif isinstance(error, openai.APIConnectionError):
            cause = "cannot be reached"
        elif isinstance(error, openai.AuthenticationError):
            cause = f"refused the key; set {self.variable}"
        else:
            # A server may quote the key back.
            said = str(error).replace(self._key() or "\0", "KEY")
            cause = f"failed: {said:.300}"
        return f"the {self.role} at {self.url} {cause}"
