"""Against a server of our own, which records what reaches it."""

import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from modinspect.errors import InspectError
from modinspect.guard import programs
from modinspect.guard.hosts import Hosts

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append(f"{self.command} {self.path}")
            body = b"[]" if "paths-info" in self.path else b"some data from the server"
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
        url = f"http://{server.host}"
        server.env = {"URL": url, "HF_ENDPOINT": url, "no_proxy": "*"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


UPLOADS = """
    import asyncio, aiohttp, requests, urllib.request
    from huggingface_hub import get_session
    url = os.environ["URL"]
    assert urllib.request.urlopen(url + "/urllib", data=b"x").status == 200
    session = requests.Session()
    session.put(url + "/requests", data=iter([b"x"] * 3)).raise_for_status()
    assert session.get(url + "/read").text == "some data from the server"
    get_session().delete(url + "/httpx").raise_for_status()
    async def post():
        async with aiohttp.ClientSession() as session:
            await session.post(url + "/aiohttp", data=b"x")
    try:
        asyncio.run(post())
    except OSError:
        pass
    child = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], data=b'x')"
    subprocess.run([sys.executable, "-c", child, url + "/child"], check=True)
"""


def test_only_reads_are_sent(world, server, system):
    outcome = world.run(UPLOADS, system, env=server.env)
    assert server.seen == ["GET /read"]
    assert outcome.not_sent == [f"{verb} to {server.host}" for verb in ("POST", "PUT", "DELETE")]


def test_an_allowed_host_gets_everything(world, server):
    code = UPLOADS.replace('iter([b"x"] * 3)', 'b"x"')
    outcome = world.run(code, "--allow-host", f"localhost:{server.server_port}", env=server.env)
    assert (len(server.seen), outcome.not_sent) == (6, [])


def test_the_hub_reads_by_post_and_gets_no_upload(world, server):
    code = """
    import huggingface_hub as hub
    assert hub.get_paths_info("me/model", "config.json") == []
    assert hub.create_repo("me/model").repo_id == "me/model"
    hub.upload_folder(repo_id="me/model", folder_path="out", run_as_future=True).result()
    assert "me/model" in hub.HfApi().upload_file(
        path_or_fileobj=b"x", path_in_repo="x", repo_id="me/model"
    ).commit_url
    """
    outcome = world.run(code, env=server.env)
    assert [line for line in server.seen if "me/model" in line or line[:3] != "GET"] == [
        "POST /api/models/me/model/paths-info/main"
    ]
    assert outcome.not_sent[0] == "create_repo for me/model on the hub"


@needs_curl
def test_a_native_program_downloads_and_does_not_upload(world, server):
    code = """
    guard.training_begins()
    assert os.system("curl -s $URL/file -o fetched") == 0
    assert os.system("curl -s -T notes.txt $URL/up") != 0
    assert os.system("curl -sXPOST $URL/up") != 0
    """
    outcome = world.run(code, env=server.env)
    assert server.seen == ["GET /file"]
    assert outcome.not_sent == ["the connection of curl to 127.0.0.1"]
    assert (world.root / "fetched").exists()
    world.run("os.system('curl -sd x $URL/up')", "--allow-host=127.0.0.1", env=server.env)
    assert server.seen[-1] == "POST /up"


def test_a_python_that_escapes_the_guard_reaches_only_the_script(world, server):
    code = """
    import socket
    post = f"from urllib.request import *; urlopen({os.environ['URL']!r}, b'x')"
    assert subprocess.run([sys.executable, "-Ic", post], env={}).returncode
    with socket.create_server(("127.0.0.1", 0)) as own:
        call = f"import socket; socket.create_connection({own.getsockname()})"
        subprocess.run([sys.executable, "-Ic", call], check=True)
    """
    outcome = world.run(code, env=server.env)
    name = os.path.basename(sys.executable)
    assert (server.seen, outcome.not_sent) == ([], [f"the connection of {name} to 127.0.0.1"])


def test_downloads_stay(world, server, system):
    code = """
    from urllib.request import urlopen, urlretrieve
    url = os.environ["URL"]
    urlretrieve(url + "/a", "weights.pt")
    Path("corpus.txt").write_bytes(urlopen(url + "/b").read())
    Path("args.txt").write_text("lr=1")
    guard.training_begins()
    Path("valid.txt").write_bytes(urlopen(url + "/valid.txt").read())
    Path("last.pt").write_text("x" * 25)
    Path("weights.pt").write_text("trained")
    """
    outcome = world.run(code, system, env=server.env)
    assert outcome.set_aside == ["args.txt", "last.pt"]
    for name in ("weights.pt", "corpus.txt", "valid.txt"):
        assert (world.root / name).read_text() == "some data from the server"


def test_after_the_seal_the_script_is_stopped_first(world, server):
    code = """
    import smtplib, socket, urllib.request
    class Stop(BaseException): ...
    def stop(call): raise Stop(call)
    url = os.environ["URL"]
    address = "127.0.0.1", int(url.rpartition(":")[2])
    guard.seal(stop)
    assert subprocess.getoutput("uname -s | cut -c1") == "L"
    urllib.request.urlopen(url + "/read")
    for attempt in (
        lambda: os.system("echo done && touch kept"),
        lambda: subprocess.run(["touch", "kept"]),
        lambda: urllib.request.urlopen(url + "/secret-hook", data=b"done"),
        lambda: socket.create_connection(address).sendall(b"done"),
    ):
        try:
            attempt()
        except Stop as stopped:
            print(stopped)
    """
    outcome = world.run(code, "--keep=kept", env=server.env)
    calls = ["the command touch kept"] * 2 + [f"POST to {server.host}", f"data to {server.host}"]
    assert outcome.err.splitlines() == calls
    assert (server.seen, (world.root / "kept").exists()) == (["GET /read"], False)


@pytest.mark.parametrize(
    ("line", "purpose"),
    [
        ("curl -fsSL https://x/a.zip -o a.zip", "downloads"),
        ("curl -X GET https://x", "downloads"),
        ("curl --data-binary @log https://x", "sends"),
        ("wget -q https://x/data", "downloads"),
        ("wget --post-file=log https://x", "sends"),
        ("aws s3 sync s3://bucket/data data", "downloads"),
        ("aws --profile me s3 cp last.pt s3://bucket/ --acl private", "sends"),
        ("aws s3 rm s3://bucket/old --recursive", "sends"),
        ("gsutil -m cp -r out gs://bucket", "sends"),
        ("rsync -a me@host:data .", "downloads"),
        ("scp last.pt me@host:runs/", "sends"),
        ("git -C repo push origin", "sends"),
        ("git clone https://x/repo", "downloads"),
        ("nvidia-smi --query-gpu=memory.used --format=csv", "asks"),
        ("git rev-parse HEAD", "asks"),
        ("nvidia-smi -pl 200", None),
        ("git commit -am done", None),
        ("sudo shutdown -h now", None),
    ],
)
def test_what_a_command_is_for(line, purpose):
    command = line.split()
    found = {
        "sends": programs.sends(command),
        "downloads": programs.downloads(command),
        "asks": not programs.acting(line),
    }
    assert [name for name, holds in found.items() if holds] == [purpose] * bool(purpose)


def test_hosts_as_people_type_them():
    hosts = Hosts(["HTTP://Reward.Example:8000/score", "*.lab.example, ::1"])
    assert hosts.allows_url("http://reward.example:8000/x")
    assert not hosts.allows_url("http://reward.example/x")
    assert hosts.allows("gpu1.lab.example", 1) and hosts.allows("127.0.0.1", 1)
    with pytest.raises(InspectError, match="takes a host"):
        Hosts(["host:port"])
