"""ASGI middleware that enforces the password, the same-origin policy and an allowlist of routes."""

import base64
import ipaddress
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Gradio has many more routes, among them a proxy and links into other sessions.
ALLOWED_ROUTES = re.compile(
    r"/(|config|theme\.css|favicon\.ico|close/\w+|(assets|static|svelte)/.*"
    r"|gradio_api/(info|app_id|cancel|reset|upload|upload_progress|queue/(join|data)|run/\w+))"
)
FILE_ROUTE = "/gradio_api/file="
CLOSE_ROUTE = "/close/"
CONTENT_SECURITY_POLICY = b"default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class AccessGuard:
    app: ASGIApp
    served_directory: Path  # no file outside it is served
    password: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"content-security-policy", CONTENT_SECURITY_POLICY),
                ]
            await send(message)

        error_response = self._check_request(Request(scope)) if scope["type"] == "http" else None
        await (error_response or self.app)(scope, receive, send_with_policy)

    def _check_request(self, request: Request) -> Response | None:
        """Return the error response, or None if the request is allowed."""
        origin, path = request.headers.get("origin"), request.scope["path"]
        if self.password and not self._verify_password(request.headers.get("authorization", "")):
            return PlainTextResponse(
                "Enter any user name and the password.",
                401,
                {"WWW-Authenticate": 'Basic charset="UTF-8", realm="Sfumato"'},
            )
        if not self.password and not is_loopback(request.url.hostname or ""):  # DNS rebinding
            return PlainTextResponse("Open the studio at localhost.", 403)
        if origin and origin.partition("://")[2] != request.headers.get("host"):
            return PlainTextResponse("Other sites may not use the studio.", 403)
        if path.startswith(FILE_ROUTE):
            file_path = Path(path.removeprefix(FILE_ROUTE))
            allowed = file_path.is_relative_to(self.served_directory) and ".." not in file_path.parts
        else:
            allowed = bool(ALLOWED_ROUTES.fullmatch(path))
        return None if allowed else PlainTextResponse("Not found.", 404)

    def _verify_password(self, header: str) -> bool:
        try:
            password = base64.b64decode(header.removeprefix("Basic ")).partition(b":")[2]
        except ValueError:
            return False
        return secrets.compare_digest(password, (self.password or "").encode())
