"""Files over HTTP, from a server that the tests start on this machine."""

import base64
import json
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ppl import PplError, read
from tests.inputs.test_formats import numbered, serialized

pytest.importorskip("aiohttp")
pytestmark = pytest.mark.filterwarnings("error::ppl.PplWarning")
# More than the 5 MiB that fsspec fetches at once.
LONG_TEXTS = [f"{number:01000}" for number in range(6000)]


class Handler(SimpleHTTPRequestHandler):
    """Serves ranges under /ranges, asks for a login under /private, and breaks off under /cut."""

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if self.path.startswith("/ranges") and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data = path.read_bytes()[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)
        else:
            super().do_GET()

    def send_head(self):
        login = self.headers["Authorization"] == "Basic " + base64.b64encode(b"ann:hush").decode()
        if self.path.startswith("/private") and not (login or self.path.endswith("?key=hush")):
            return self.send_error(403)
        return super().send_head()

    def copyfile(self, source, target):
        target.write(source.read(100_000 if self.path.startswith("/cut") else -1))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    long = serialized(numbered(LONG_TEXTS), "jsonl")
    files = {
        "private/a.jsonl": json.dumps({"text": "a"}).encode(),
        "private/a.txt": b"a",
        "shards/b.jsonl": b'"b"',
        "shards/a b.jsonl": b'"a"',
        "shards/_hidden.jsonl": b'"hidden"',
        "shards/more/c.jsonl": b'"c"',
        "page.txt": b"<!DOCTYPE html>\n<html>Sign in</html>",
        "cut/long.jsonl": long,
    }
    for folder in "ranges", "plain":
        files[f"{folder}/long.jsonl"] = long
        files[f"{folder}/long.parquet"] = serialized(numbered(LONG_TEXTS), "parquet")
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as server:
        # A client that has read enough hangs up, which is no fault.
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def contents(url, **flags):
    return [row.content for row in read(url, **flags).rows()]


@pytest.mark.parametrize("url", ["http://{}/private/a.{}?key=hush", "http://ann:hush@{}/private/a.{}"])
def test_a_query_or_a_login_is_sent_but_is_no_part_of_the_name(host, url):
    rows = [row for suffix in ("jsonl", "txt") for row in read(url.format(host, suffix)).rows()]
    folder = f"http://{host}/private"
    assert [(row.content, row.where, row.id) for row in rows] == [
        ("a", f"{folder}/a.jsonl, line 1", None),
        ("a", f"{folder}/a.txt", f"{folder}/a.txt"),
    ]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://{}/private/a.txt?token=hush", "403"),
        ("http://{}/private/a.txt?hush", "403"),
        ("http://bob:hush@{}/private/a.txt", "403"),
        ("http://hush@{}/missing.txt?sig=hush", "404"),
        ("http://bob:hu/hush@{}/a.txt", "cannot be read"),
        ("http://{}/shards/*.csv?sig=hush", "no file matches"),
        ("http://{}/shards/?sig=hush", "index page"),
        ("http://{}/cut/long.jsonl?sig=hush", "cannot be read"),
        ("http:/{}/a.txt?sig=hush", "no file matches"),
        ("unknown://bob:hush@{}/a.txt?sig=hush", "cannot be read"),
    ],
)
def test_no_message_or_traceback_holds_a_secret(host, url, cause):
    with pytest.raises(PplError, match=cause) as raised:
        contents(url.format(host))
    assert "hush" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("path", ["/shards/", "/shards", ""])
@pytest.mark.parametrize("format", [None, "text"])
def test_an_index_page_is_refused(host, path, format):
    with pytest.raises(PplError, match=r"index page.*\*\.jsonl"):
        read(f"http://{host}{path}", format=format)


def test_a_web_page_in_place_of_a_file_is_refused(host):
    with pytest.raises(PplError, match=r"looks like a web page.*--format text"):
        contents(f"http://{host}/page.txt")
    assert "Sign in" in contents(f"http://{host}/page.txt", format="text")[0]


def test_a_pattern_matches_the_links_of_index_pages(host):
    assert contents(f"http://{host}/shards/*.jsonl") == ["a", "b"]
    assert contents(f"http://{host}/shards/**/*.jsonl?download=true") == ["a", "b", "c"]


@pytest.mark.parametrize("folder", ["ranges", "plain"])
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_large_file_is_read_with_or_without_ranges(host, folder, format):
    source = read(f"http://{host}/{folder}/long.{format}")
    assert [row.content for row in source.rows()] == LONG_TEXTS
    assert source.fraction() == 1
