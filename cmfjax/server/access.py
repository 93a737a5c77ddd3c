"""Who may use the server."""

import hmac
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.exceptions import HTTPException
from starlette.requests import Request


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    host: str
    key: str | None

    def check(self, request: Request) -> None:
        """With no key, a browser's own headers are all that tells a web page from a client."""
        headers = request.headers
        if self.key:
            given = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {self.key}".encode()):
                raise HTTPException(401, "the API key is missing or wrong")
        elif "origin" in headers or headers.get("content-type", "").startswith("text/plain"):
            raise HTTPException(
                403, "what a web page could send is refused unless --api-key is set"
            )
        # A site can point its own name at this machine.
        elif is_loopback(self.host) and not is_loopback(_name(headers.get("host", "localhost"))):
            raise HTTPException(403, "this Host is refused on loopback unless --api-key is set")


def _name(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
