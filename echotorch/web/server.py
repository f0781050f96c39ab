"""The Starlette application of both pages. It listens on loopback and requires a token."""

import secrets
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from echotorch.core.errors import EchoTorchError, OutputError
from echotorch.io.decisions import ConflictError

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class PageUrls(NamedTuple):
    """The URLs of a served page.

    Attributes:
        page: contains the token.
        launch: redirects to ``page`` once only, so it is safe in a browser's command line, which other
            users can read.
    """

    page: str
    launch: str


class _TokenMiddleware:
    """Rejects requests that lack the token or come from another origin.

    The token is in the path and not in a cookie, which a browser would send to every port of this machine.
    """

    def __init__(self, app: ASGIApp, token: str, launch_token: str) -> None:
        self._app, self._token, self._launch_tokens = app, token, [launch_token]  # emptied on first use

    def _select_handler(self, scope: Scope) -> ASGIApp:
        headers, request_token = Headers(scope=scope), scope["path"][1:].partition("/")[0].encode()
        own_origin = f"http://{headers['host']}"
        if headers.get("origin", own_origin) == own_origin:
            if secrets.compare_digest(request_token, self._token.encode()):
                return self._app
            if self._launch_tokens and secrets.compare_digest(request_token, self._launch_tokens[0].encode()):
                self._launch_tokens.clear()
                return RedirectResponse(f"/{self._token}/")
        return PlainTextResponse("Open the address that echotorch printed.", HTTPStatus.FORBIDDEN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        await self._select_handler(scope)(scope, receive, send_with_headers)


def _handle_error(_: Request, error: Exception) -> Response:
    status = HTTPStatus.CONFLICT if isinstance(error, ConflictError) else HTTPStatus.UNPROCESSABLE_ENTITY
    return JSONResponse({"error": str(error).encode(errors="backslashreplace").decode()}, status)


def _build_application(page: str, routes: Sequence[Route], token: str, launch_token: str) -> Starlette:
    index_route = Route("/", lambda _: FileResponse(_STATIC_DIRECTORY / page))
    return Starlette(
        routes=[
            Mount(
                f"/{token}",
                routes=[index_route, *routes, Mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))],
            )
        ],
        middleware=[
            # Prevents DNS rebinding: another site can resolve its name to 127.0.0.1, but the browser then
            # sends that name as Host. The port is not checked, so that tunnels work.
            Middleware(TrustedHostMiddleware, ["127.0.0.1", "localhost"], www_redirect=False),
            Middleware(_TokenMiddleware, token, launch_token),
        ],
        exception_handlers={EchoTorchError: _handle_error},
    )


@contextmanager
def serve_page(page: str, routes: Sequence[Route], port: int = 0) -> Iterator[PageUrls]:
    """Serve a page from a thread for the duration of the block, and yield its URLs.

    Args:
        page: the name of an HTML file in the ``static`` directory.
        routes: the page's other routes.
        port: on 127.0.0.1, or 0 for any free port.

    Raises:
        OutputError: if ``port`` cannot be bound.
    """
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise OutputError(f"the page cannot be served on port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tokens = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
    server = uvicorn.Server(
        uvicorn.Config(
            _build_application(page, routes, *tokens),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=10,
        )
    )
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with listener:
        urls = PageUrls(*(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/" for token in tokens))
        thread.start()
        try:
            yield urls
        finally:
            server.should_exit = True
            thread.join()
