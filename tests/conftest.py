import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import nbformat
import pytest
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook
from support import FAMILIES, KEY, tiny_backbone

from georeason.kernels.precision import FP32_VARIABLE
from georeason.support.endpoint import KEY_VARIABLE


@pytest.fixture(scope="session", autouse=True)
def same_on_every_machine(tmp_path_factory):
    """Tests never share results through the user's cache, or round as one kind of processor would."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEOREASON_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv(FP32_VARIABLE, "1")
        yield


@pytest.fixture(params=FAMILIES)
def backbone(request):
    return tiny_backbone(request.param)


@pytest.fixture
def notebooks_in_process(monkeypatch):
    """For tests of which notebooks run and what they write. A new kernel would spend ten seconds on imports."""

    def execute_notebook(path, output, parameters, cwd, **_):
        notebook = parameterize_notebook(load_notebook_node(str(path)), parameters, kernel_name="python3")
        cells = [cell.source.replace("%matplotlib inline", "") for cell in notebook.cells if cell.cell_type == "code"]
        namespace = {"In": cells, "display": lambda *_: None}
        with contextlib.chdir(cwd):
            for cell in cells:
                exec(cell, namespace)
        nbformat.write(notebook, output)
        return notebook

    monkeypatch.setattr("papermill.execute_notebook", execute_notebook)


@pytest.fixture
def server(monkeypatch):
    """An endpoint on this machine. `reply` gives a status for each request's text, and a text or a whole body.

    `extra` joins each choice, `options` records each request's, and `refuse` may give an error for them.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            options = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            content = options.pop("messages")[0]["content"]
            local.options.append(options)
            local.asked.append(content[-1]["text"])
            local.keys.add(self.headers["Authorization"])
            error = local.refuse(options)
            status, body = (400, {"error": error}) if error else local.reply(content[-1]["text"])
            if isinstance(body, str):
                body = {"choices": [{"message": {"content": body}} | local.extra]}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    local = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    local.extra, local.options, local.refuse = {}, [], lambda _: None
    local.asked, local.keys, local.url = [], set(), f"http://127.0.0.1:{local.server_port}/v1"
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=local.serve_forever, args=[0.02], daemon=True).start()
    yield local
    local.shutdown()
    local.server_close()
