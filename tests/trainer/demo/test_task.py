import functools
import http.server
import io
import tarfile
import threading
from pathlib import Path

import pytest

from mixres_shared.errors import MixresError
from mixres_shared.flags import ReadingFlags
from mixres_trainer.demo.task import Task, fetch_fsdd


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
        folder = fetch_fsdd(tmp_path / "cache/fsdd", url)
    assert (len(list(folder.iterdir())), len(requests)) == (3000, 1)
    assert not list(tmp_path.rglob("*outside*"))


def test_other_recordings_are_refused_and_not_kept(tmp_path, publisher):
    url, _ = publisher({"recordings/0_george_0.wav": b"changed"})
    with pytest.raises(MixresError, match="do not have the expected digest"):
        fetch_fsdd(tmp_path / "cache/fsdd", url)
    assert not list((tmp_path / "cache").iterdir())


def test_a_failed_download_names_the_way_round_it(tmp_path, publisher):
    url, _ = publisher({})
    with pytest.raises(MixresError, match=r"Cannot download .* leave out --data"):
        fetch_fsdd(tmp_path / "cache/fsdd", f"{url}.missing")


def test_a_task_passes_on_each_flag_that_was_given_as_the_commands_spell_it():
    reading = ReadingFlags(rate_hz=50.0, label_column="2", timezone="Europe/Berlin")
    task = Task(data=Path("walks"), window_seconds=2.5, full="subject=1", reading=reading, resolution="full")
    assert " ".join(map(str, task.arguments())) == (
        "--data walks --window 2.5 --full subject=1 --rate 50.0 --label-column 2 --timezone Europe/Berlin"
    )
