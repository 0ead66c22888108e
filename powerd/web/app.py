"""The web application, and what holds for every request."""

from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from flask import Flask, Response, abort, make_response, render_template, request
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException

from powerd.errors import BadInputError, PowerdError
from powerd.settings.web import HttpSettings
from powerd.web import api, monitoring, pages
from powerd.web.source import Source

_HEADERS = {
    # Plotly writes its own style sheets. Scripts come only from files.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def create_app(source: Source, *, on_loopback: bool) -> Flask:
    app = Flask(__name__)
    app.jinja_options = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    names = (source.settings.http or HttpSettings()).server_names

    @app.before_request
    def admit() -> None:
        if (on_loopback or names) and not _is_our_name(request.headers.get("Host", "localhost"), names):
            abort(421, "this server does not go by that name; use its IP address, or add the name to http.server_names")
        if request.method not in ("GET", "HEAD"):
            abort(405, ["GET", "HEAD"], "this server is read-only")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    app.register_error_handler(HTTPException, _refusal)
    app.register_error_handler(PowerdError, _failure)
    for part in (pages, api, monitoring):
        app.register_blueprint(part.routes(source))
    return app


def _is_our_name(header: str, names: tuple[str, ...]) -> bool:
    """Another site can point its own name at this machine, and its scripts could then read what is served here."""
    with suppress(ValueError):
        name = (urlsplit(f"//{header}").hostname or "").removesuffix(".")
        return name in ("localhost", *names) or bool(ip_address(name))
    return False


def _refusal(error: HTTPException) -> Response:
    response = _problem(str(error.description), error.code or 500)
    response.headers.extend([header for header in error.get_headers() if header[0] != "Content-Type"])
    return response


def _failure(error: PowerdError) -> Response:
    return _problem(str(error), 400 if isinstance(error, BadInputError) else 503)


def _problem(text: str, status: int) -> Response:
    on_page = request.blueprint == "pages" and status != 421
    return make_response(render_template("problem.html", text=text) if on_page else {"error": text}, status)
