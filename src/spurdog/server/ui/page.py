"""The chat page. It is a client of the public routes, so this only serves its files and parses Markdown."""

from importlib.resources import files

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

from spurdog.server.ui import markdown_route

# Not guessed from the name: some systems map .js to a type that browsers won't run.
_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types required, the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A browser would otherwise look up the hosts of a reply's links.
    "Cache-Control": "no-cache",  # So that an upgrade never mixes old files with new.
}


def add_routes(app: FastAPI) -> None:
    markdown_route.add_route(app)
    folder = files("spurdog.server.ui") / "static"
    index = (folder / "index.html").read_bytes()
    assets = {
        file.name: (file.read_bytes(), kind)
        for file in folder.iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return Response(index, headers=_HEADERS, media_type="text/html")

    @app.api_route("/static/{name}", methods=["GET", "HEAD"], include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        content, kind = assets[name]
        return Response(content, headers=_HEADERS, media_type=kind)
