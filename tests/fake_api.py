"""An OpenAI-compatible server on loopback, whose replies and faults a test chooses."""

import json
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def completion(text, finish="stop", reasoning_tokens=0, **message):
    return {
        "model": "served-1",
        "choices": [{"message": {"content": text, **message}, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": 11,
            "completion_tokens": 7 + reasoning_tokens,
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        },
    }


def error(status, message, code=None, **headers):
    return status, {"error": {"message": message, "code": code}}, headers


@contextmanager
def serving(reply, port=0, models=None, told=None):
    """`reply(request)` returns a body, or (status, body, headers), or None to hang up.

    A body that is a generator of bytes is sent piece by piece. `models` are the cards it lists,
    and `told` has its replies to other GET routes.
    """
    seen, lock = SimpleNamespace(requests=[], active=0, most_active=0), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            routes = {"/v1/models": models and {"data": models}, **(told or {})}
            body = routes.get(self.path)
            self.send(*((200, body, {}) if body else error(404, "Not Found")))

        def do_POST(self):
            try:
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            except ValueError:  # the client was killed
                return
            text = body["messages"][-1]["content"] if "messages" in body else body.get("prompt")
            request = SimpleNamespace(
                path=self.path, headers=self.headers, body=body, text=text, time=time.monotonic()
            )
            with lock:
                request.attempt = sum(earlier.body == body for earlier in seen.requests)
                seen.requests.append(request)
                seen.active += 1
                seen.most_active = max(seen.most_active, seen.active)
            answer = reply(request)
            with lock:
                seen.active -= 1
            if answer is not None:
                with suppress(OSError):
                    self.send(*(answer if isinstance(answer, tuple) else (200, answer, {})))

        def send(self, status, body, headers):
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            if not isinstance(body, Generator):
                data = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_header("Content-Length", str(len(data)))
                body = [data]
            self.end_headers()
            for piece in body:
                self.wfile.write(piece)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        seen.port = server.server_port
        seen.url = f"http://127.0.0.1:{seen.port}/v1"
        try:
            yield seen
        finally:
            server.shutdown()


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
