import functools
import http.server
import io
import tarfile
import threading

import pytest

from mixres_shared.errors import MixresError
from mixres_trainer.demo import task as fsdd


@pytest.fixture
def publisher(tmp_path):
    """Serves files as GitHub's archive of the data set would. Gives the URL, and the requests so far."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    def publish(files):
        with tarfile.open(tmp_path / "archive.tar.gz", "w:gz", compresslevel=1) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(f"free-spoken-digit-dataset-26eb9aa/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return f"http://127.0.0.1:{server.server_port}/archive.tar.gz", requests

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield publish
        server.shutdown()


def test_the_real_recordings_have_the_pinned_digest_and_are_fetched_once(tmp_path, publisher, real_data):
    files = {f"recordings/{path.name}": path.read_bytes() for path in real_data("fsdd").glob("*.wav")}
    url, requests = publisher(files | {"README.md": b"", "recordings/../../0_outside_0.wav": b""})
    for _ in range(2):
        folder = fsdd.fetch(tmp_path / "cache/fsdd", url)
    assert (len(list(folder.iterdir())), len(requests)) == (3000, 1)
    assert not list(tmp_path.rglob("*outside*"))


def test_other_recordings_are_refused_and_not_kept(tmp_path, publisher):
    url, _ = publisher({"recordings/0_george_0.wav": b"changed"})
    with pytest.raises(MixresError, match="do not have the expected digest"):
        fsdd.fetch(tmp_path / "cache/fsdd", url)
    assert not list((tmp_path / "cache").iterdir())


def test_a_failed_download_names_the_way_round_it(tmp_path, publisher):
    url, _ = publisher({})
    with pytest.raises(MixresError, match=r"Cannot download .* leave out --data"):
        fsdd.fetch(tmp_path / "cache/fsdd", f"{url}.missing")
